project: ${oc.env:WANDB_PROJECT,sb3-qext}
entity: ${oc.env:WANDB_ENTITY,null}
# null is the name of the output directory.
group: ${oc.env:WANDB_RUN_GROUP,null}
# Without any, WANDB_TAGS applies.
tags: []
# auto, online, offline or disabled. auto is online with a login and offline without.
mode: ${oc.env:WANDB_MODE,auto}
# Log each finished run's model as the artifact model-RUN_ID.
log_model: false
