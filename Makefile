export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
PKGS ?= ./...
TESTFLAGS ?=
IMAGE ?= picket:dev

binary = bin/$(if $(filter kubectl-%,$1),$1,picket-$1)
COMMANDS := $(notdir $(wildcard cmd/*))
AS_ROOT := $(CURDIR)/hack/as-root.sh
# Fills the tool cache as the caller, and tells root where it is.
WITH_TOOLS := PICKET_CACHE=$$(go run ./hack/fetch-tools) && export PICKET_CACHE &&
RELEASE = go run ./hack/release -version='$(VERSION)' -image='$(IMAGE)'

.PHONY: build image push dist test test-cluster test-conformance test-kernel agent-variant bench demo generate lint clean help $(COMMANDS:%=build-%)

build: $(COMMANDS:%=build-%) ## Build Picket's programs into bin/

$(COMMANDS:%=build-%): build-%:
	go build -ldflags '-X picket.dev/picket/pkg/version.Version=$(VERSION)' -o $(call binary,$*) ./cmd/$*

image: ## Write the image to dist/picket.tar (PLATFORMS=linux/arm64 for another machine)
	@$(RELEASE) $(if $(PLATFORMS),-platforms='$(PLATFORMS)') image

push: ## Push the image for amd64 and arm64 to IMAGE=REGISTRY/NAME:TAG
	@$(RELEASE) -platforms='$(or $(PLATFORMS),linux/amd64 linux/arm64)' push

dist: ## Write archives of the kubectl plugins and manifests to dist/ (narrow with PLATFORMS)
	@$(RELEASE) -platforms='$(or $(PLATFORMS),linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64)' dist

test: build agent-variant ## Run unit and end-to-end tests (uses sudo; narrow with PKGS and TESTFLAGS)
	@hack/prepare-machine.sh
	@test -d ../shared/conformance || echo 'The Cyclonus cases will be skipped: ../shared/conformance is absent.'
	@go run ./hack/fetch-tools octavia
	@$(AS_ROOT) true
	$(WITH_TOOLS) go test -exec "'$(AS_ROOT)'" -count=1 -timeout=25m $(PKGS) $(TESTFLAGS)

test-cluster test-conformance: override IMAGE = picket:dev
test-cluster: image $(addprefix build-,$(filter kubectl-%,$(COMMANDS))) ## Install the image on a cluster with real kubelets, and test it (uses sudo)
	@hack/prepare-machine.sh cluster
	@go run ./hack/fetch-tools helm >/dev/null
	@$(RELEASE) dist
	$(WITH_TOOLS) go test -tags=cluster -exec "'$(AS_ROOT)'" -count=1 -timeout=15m $(TESTFLAGS) ./test/cluster

test-conformance: image build-kubectl-picket ## Run the upstream ClusterNetworkPolicy suite on that cluster (uses sudo)
	@hack/prepare-machine.sh cluster
	go -C test/conformance/suite test -c -o '$(CURDIR)/bin/conformance/suite'
	go build -o bin/conformance/ ./test/conformance ./test/conformance/agnhost
	@$(WITH_TOOLS) $(AS_ROOT) bin/conformance/conformance $(TESTFLAGS)

# The resolver's row is a Go benchmark, and picket-bench has the others.
LAB_ROWS = $(filter-out resolver,$(ROWS))
bench: build ## Measure speed and memory into dist/bench (uses sudo; narrow with ROWS, size with BENCHFLAGS)
ifneq ($(if $(ROWS),$(LAB_ROWS),all),)
	@hack/prepare-machine.sh
	@mkdir -p dist/bench
	go build -o bin/picket-bench ./test/bench
	@$(WITH_TOOLS) $(AS_ROOT) bin/picket-bench --out=dist/bench $(BENCHFLAGS) $(LAB_ROWS)
endif
ifneq ($(if $(ROWS),$(filter resolver,$(ROWS)),all),)
	go test -run='^$$' -bench='Resolver|Churn' -benchtime=1x ./pkg/controller/publish
	go test -run='^$$' -bench=Event ./pkg/controller/publish
endif

test-kernel: build-agent build-cni ## Run test/kernel on Debian's 6.12 kernel under QEMU (needs qemu-system-x86 and cpio)
	go build -o bin/picket-boot ./test/kernel/boot
	go test -tags=qemu -exec "'$(CURDIR)/bin/picket-boot'" -count=1 -timeout=15m $(TESTFLAGS) ./test/kernel

agent-variant:
	go run ./test/faults/variant bin/picket-agent-variant

demo: build ## Show a policy at work on two nodes (uses sudo; KEEP=1 leaves the cluster up)
	go build -o bin/picket-demo ./test/demo
	@$(WITH_TOOLS) $(AS_ROOT) bin/picket-demo $(if $(filter-out 0,$(KEEP)),--keep)

generate: ## Regenerate API code, manifests and BPF objects (needs clang-19, llvm-19 and libbpf-dev)
	hack/update-codegen.sh
	hack/update-manifests.sh
	go generate ./pkg/agent/datapath

lint: ## Run go vet and golangci-lint
	go vet -tags=cluster,qemu ./...
	golangci-lint run ./...

clean: ## Remove bin/ and dist/
	rm -rf bin dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
