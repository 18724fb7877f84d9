site_name: agent_r1
strict: true
hooks: [scripts/site_files.py]
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - README.md
  - First steps: [docs/start.md, docs/tutorial.md, docs/concepts.md]
  - Your agent: [docs/agents.md, docs/gateway.md, docs/processes.md, docs/sandbox.md, docs/images.md, docs/python.md, docs/data.md, docs/new-recipe.md]
  - Training: [docs/algorithms.md, docs/imitation.md, docs/models.md, docs/runs.md, docs/experiments.md, docs/viewer.md, docs/cluster.md]
  - Recipes:
      - recipes/countdown/README.md
      - recipes/gsm8k/README.md
      - recipes/mbpp/README.md
      - recipes/maze/README.md
      - recipes/hotpotqa/README.md
      - recipes/alfworld/README.md
      - recipes/webshop/README.md
      - recipes/paper_search/README.md
  - Reference: [docs/configuration.md, docs/api.md, docs/migrating.md, docs/performance.md, docs/limits.md, CHANGELOG.md, docs/contributing.md]
