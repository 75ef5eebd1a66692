site_name: sb3_qext
site_description: The Q-learning family as drop-in classes for Stable-Baselines3
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Getting started: [installation.md, tutorial.md, choosing.md]
  - Training agents: [agents.md, actions.md, continuous.md, atari.md, tabular.md, fitted_q.md, overestimation.md, extending.md]
  - Saving and deploying: [models.md, resume.md, export.md]
  - Experiments: [experiments.md, baselines.md, tuning.md, reports.md, wandb.md, clusters.md, integrations.md]
  - Reference: [cli.md, hyperparameters.md, normalization.md, formats.md, benchmarks.md, speed.md, architecture.md, limits.md, api.md]
