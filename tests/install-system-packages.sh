#!/usr/bin/env bash
# Install the programs that the tests start: Chromium, PostgreSQL and pdfLaTeX.
set -euo pipefail

packages=()
command -v chromium >/dev/null || packages+=(chromium)
command -v pdflatex >/dev/null || packages+=(texlive-latex-base texlive-latex-recommended)
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || packages+=(postgresql)
((${#packages[@]})) || exit 0

if ((EUID == 0)) && command -v apt-get >/dev/null; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
else
  echo "Some tests will be skipped. To run them: sudo apt-get install ${packages[*]}" >&2
fi
