build_dependencies:
  - pip
dependencies:
  - -c constraints.txt
  - -e .
