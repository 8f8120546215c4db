#!/usr/bin/env bash
# Copies the CRDs into the chart, and renders the install files from it.
set -euo pipefail
cd "$(dirname "$0")/.."
helm=$(go run ./hack/fetch-tools helm)

{
	echo '{{/* Generated from manifests/crds by make generate. In crds/, Helm would neither upgrade nor remove them. */}}'
	sed 's/{{/{{ "{{" }}/g' manifests/crds/*.yaml
} >manifests/chart/templates/crds.yaml

# render FILE PAGE [HELM FLAG...]
render() {
	rendered=$("$helm" template picket manifests/chart --namespace kube-system "${@:3}")
	{
		echo "# Generated from manifests/chart by make generate. See $2."
		sed '/^# Source: /d' <<<"$rendered" | cat --squeeze-blank
	} >"$1"
}
render manifests/install.yaml docs/install.md
render manifests/aws/agent.yaml docs/aws.md --set controller.replicas=0 --set 'agent.extraArgs={--format=aws}'
