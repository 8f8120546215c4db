#!/usr/bin/env bash
# Copies the CRDs into the chart, and renders manifests/install.yaml from it.
set -euo pipefail
cd "$(dirname "$0")/.."
helm=$(go run ./hack/fetch-tools helm)

{
	echo '{{/* Generated from manifests/crds by make generate. In crds/, Helm would neither upgrade nor remove them. */}}'
	sed 's/{{/{{ "{{" }}/g' manifests/crds/*.yaml
} >manifests/chart/templates/crds.yaml

rendered=$("$helm" template picket manifests/chart --namespace kube-system)
{
	echo '# Generated from manifests/chart by make generate. See docs/install.md.'
	sed '/^# Source: /d' <<<"$rendered" | cat --squeeze-blank
} >manifests/install.yaml
