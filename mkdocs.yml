site_name: celery-workhorse
site_description: A PostgreSQL broker, a PostgreSQL result backend and versioned task contracts for Celery

theme:
  name: material
  # The theme's own fonts would be loaded from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins: [search]
hooks: [tools/mkdocs_hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists
  - toc:
      permalink: true
      # Makes the anchors that a git host makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial:
      - getting-started.md
  - How-to:
      - moving.md
      - transactions.md
      - django.md
      - async.md
      - flow-control.md
      - long-tasks.md
      - beat.md
      - tags.md
      - adopting.md
      - contracts.md
      - schema-files.md
      - typed-schemas.md
      - changing-a-contract.md
      - encryption.md
      - testing.md
      - telemetry.md
      - production.md
      - kubernetes.md
      - operating.md
      - monitoring.md
  - Explanation:
      - delivery.md
      - redaction.md
      - performance.md
      - capacity.md
      - architecture.md
      - patches.md
  - Reference:
      - Names and settings: reference.md
      - commands.md
      - sql.md
      - glossary.md
      - CHANGELOG.md
      - contributing.md
