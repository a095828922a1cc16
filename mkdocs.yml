# `make docs` copies the pages to docs_dir in the repository's layout, so that one link works in both places.
site_name: surekern
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme: {name: material, font: false, features: [navigation.sections, content.code.copy]}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            heading_level: 3
            separate_signature: true
            show_source: false
            merge_init_into_class: true
            docstring_section_style: list

nav:
  - Start: [README.md, docs/tutorial.md, docs/switching.md]
  - Functions:
      - docs/norm.md
      - docs/rope.md
      - docs/attention.md
      - docs/paged.md
      - docs/conv1d.md
      - docs/scan.md
      - docs/sampling.md
      - docs/logits.md
      - docs/api.md
  - Using them: [docs/arrays.md, docs/training.md, docs/frameworks.md, docs/transformers.md, docs/cpp.md]
  - About: [docs/guarantees.md, docs/performance.md, docs/building.md, CHANGELOG.md]
  - Developing: [CONTRIBUTING.md, docs/architecture.md]
