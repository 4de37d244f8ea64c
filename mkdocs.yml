# `make docs` copies the pages to build/manual, and builds the site from there.
site_name: geomtaichi
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false
  palette: {primary: blue grey}
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [docs/site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # A line may describe two.

nav:
  - Home: README.md
  - Guides:
      - docs/queries.md
      - docs/signs.md
      - docs/rays.md
      - docs/images.md
      - docs/losses.md
      - docs/scores.md
      - docs/contact.md
      - docs/surfaces.md
      - docs/registration.md
      - docs/fitting.md
      - docs/theseus.md
      - docs/files.md
      - docs/cli.md
      - docs/pytorch3d.md
  - Reference:
      - docs/api.md
      - docs/api-theseus.md
      - docs/contract.md
      - docs/conventions.md
      - docs/storing.md
      - docs/devices.md
      - docs/performance.md
      - docs/architecture.md
      - CHANGELOG.md
  - Notebooks:
      - notebooks/README.md
      - notebooks/1_distances.ipynb
      - notebooks/2_fitting.ipynb
      - notebooks/3_jacobians.ipynb
      - notebooks/4_theseus.ipynb
      - notebooks/5_own_kernel.ipynb
      - notebooks/6_whole_mesh.ipynb
      - notebooks/7_skinned_figure.ipynb
      - notebooks/8_rays_and_contact.ipynb
      - notebooks/9_scan_to_mesh.ipynb
      - notebooks/10_optimise_a_field.ipynb
      - notebooks/11_ring_of_scans.ipynb
      - notebooks/12_train_a_network.ipynb
      - notebooks/13_from_masks.ipynb
