site_name: netmark
site_description: Watermark trained classifiers, and prove ownership from their answers.
use_directory_urls: false  # so that the site also opens from a folder
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # nothing is fetched from another host
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [site.css]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_overloads: false
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]

nav:
  - Install: index.md
  - Tutorial: guide.md
  - concepts.md
  - Other models: [text.md, sound.md, tables.md, backbones.md]
  - Tasks: [marking.md, recipients.md, ties.md, remote.md, evidence.md, audits.md, recommend.md, studies.md]
  - Reference:
      - usage.md
      - api.md
      - models.md
      - data.md
      - verdicts.md
      - schemes.md
      - spread.md
      - attacks.md
      - departures.md
      - bibliography.md
  - Measurements:
      - measurements/index.md
      - measurements/marking.md
      - measurements/robustness.md
      - measurements/text.md
      - measurements/sound.md
      - measurements/tables.md
      - measurements/backbones.md
      - measurements/papers.md
      - measurements/speed.md
  - Development: [architecture.md, extending.md]
