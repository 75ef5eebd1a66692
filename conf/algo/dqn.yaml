# Every variant builds this one class, so that no preset's defaults apply.
_target_: sb3_qext.DQN
# Fallback values. With another _target_, that class's defaults replace them, unless a packaged algo was chosen by name.
double: ${oc.select:class_default,false}
dueling: ${oc.select:class_default,false}
noisy: ${oc.select:class_default,false}
munchausen: ${oc.select:class_default,false}
prioritized: ${oc.select:class_default,false}
distribution: ${oc.select:class_default,scalar}
n_steps: ${oc.select:class_default,1}
