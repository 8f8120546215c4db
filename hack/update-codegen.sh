#!/usr/bin/env bash
# Regenerates deepcopy functions, the clientset, listers, informers and CRDs from pkg/apis.
set -euo pipefail
cd "$(dirname "$0")/.."
export CGO_ENABLED=0

module=picket.dev/picket
out=$module/pkg/generated
api=$module/pkg/apis/picket/v1alpha1
generate() { go tool "$1" --go-header-file /dev/null "${@:2}"; }

generate deepcopy-gen --output-file zz_generated.deepcopy.go "$api"
rm -rf pkg/generated/{clientset,listers,informers}
generate client-gen --clientset-name versioned --input-base "" --input "$api" \
  --output-dir pkg/generated/clientset --output-pkg "$out/clientset"
generate lister-gen --output-dir pkg/generated/listers --output-pkg "$out/listers" "$api"
generate informer-gen --versioned-clientset-package "$out/clientset/versioned" --listers-package "$out/listers" \
  --output-dir pkg/generated/informers --output-pkg "$out/informers" "$api"
go tool controller-gen crd paths="$api" output:crd:dir=manifests/crds

# AWS's format has a clientset of its own, so that only its two packages link it.
api=$module/pkg/apis/aws/v1alpha1
generate deepcopy-gen --output-file zz_generated.deepcopy.go "$api"
generate client-gen --clientset-name aws --fake-clientset=false --input-base "" --input "$api" \
  --output-dir pkg/generated/clientset --output-pkg "$out/clientset"
go tool controller-gen crd paths="$api" output:crd:dir=manifests/aws/crds
