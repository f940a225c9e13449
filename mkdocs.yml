site_name: truelift
site_description: Who should get an incentive, and what it really earns.
theme: readthedocs
extra_css: [manual.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members: false
            heading_level: 3
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, warnings: false}
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Guides:
      - index.md
      - report.md
      - concepts.md
      - campaigns.md
      - designs.md
      - weekly.md
      - serving.md
      - outcomes.md
      - why.md
      - hillstrom.md
      - jtpa.md
      - ads.md
      - scale.md
      - migrating.md
  - Background:
      - model.md
      - papers.md
      - reproduction.md
      - benchmarks.md
  - Reference:
      - reference.md
      - files.md
      - events.md
      - databases.md
      - api.md
      - architecture.md
