// Package manifests embeds the install manifest for kubectl-picket.
package manifests

import _ "embed"

// Install is install.yaml, which hack/update-manifests.sh renders from the chart.
//
//go:embed install.yaml
var Install []byte
