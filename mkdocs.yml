site_name: handful
site_description: Robust image classifiers from a handful of examples
use_directory_urls: false  # The built site opens from the file system, without a server.
exclude_docs: |
  *.py
  __pycache__/
extra_css: [site.css]
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts load from an external host.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - A classifier from your photos: tutorial-classifier.md
      - Train, attack and change a method: tutorial-research.md
  - How-to guides:
      - Make a classifier: classifiers.md
      - Defend against attacks: robustness.md
      - Write reports and heat maps: report.md
      - Serve a classifier: serving.md
      - Export to ONNX: export.md
      - Use handful from Python: api.md
      - Evaluate an encoder: evaluation.md
      - Train an encoder: training.md
      - Use your own backbone, loss and head: own-components.md
      - Reproduce the papers: reproducing.md
      - Work on handful: development.md
  - Concepts:
      - How the classifier works: method.md
      - ANROT-HELANet: anrot.md
      - FLAT: flat.md
      - Equations to code: equations.md
  - Reference:
      - Commands: commands.md
      - Python reference: reference.md
      - Inputs: inputs.md
      - Data sets: datasets.md
      - Recipes: recipes.md
      - File formats: files.md
      - Limits and failures: limits.md
      - Results: results.md
      - CIFAR-FS encoders: encoders.md
      - Changelog: changelog.md
