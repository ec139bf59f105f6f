site_name: node_train
site_description: Train neural ODEs as fast as a memory budget allows
# So that the site opens from the disk, without a server.
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, node_train]
extra_css: [style.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would be fetched from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            line_length: 100
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options:
              # A class documents its constructor, which a dataclass or a module generates.
              warn_unknown_params: false
              returns_multiple_items: false
              returns_named_value: false

nav:
  - Home: index.md
  - Examples:
      - Your own loop: examples/own-loop.md
      - A potential on images: examples/potential.md
      - Running out of memory: examples/out-of-memory.md
      - A rollout in lax.scan: examples/rollout.md
      - A loss that holds a derivative: examples/second-derivatives.md
      - A Hydra run and a sweep: examples/hydra-sweep.md
  - How to:
      - concepts.md
      - budgets.md
      - training.md
      - models.md
      - choosing.md
      - sweeps.md
      - gpus.md
      - data.md
      - tutorial.md
      - fitting.md
      - surrogates.md
      - flows.md
      - stiff.md
  - Reference:
      - The Python API:
          - Overview: api.md
          - reference/planning.md
          - reference/solving.md
          - reference/training.md
          - reference/flows.md
          - reference/zoo.md
          - reference/adjoints.md
          - reference/tasks.md
      - commands.md
      - planning.md
      - training-rules.md
      - gpu-memory.md
      - gpu-check.md
      - data-files.md
      - fitting-method.md
      - formats.md
      - limits.md
  - About:
      - results.md
      - Upgrade steps: changelog.md
      - internals.md
