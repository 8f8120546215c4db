export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)
PKGS ?= ./...
TESTFLAGS ?=

binary = bin/$(if $(filter kubectl-%,$1),$1,picket-$1)
COMMANDS := $(notdir $(wildcard cmd/*))
AS_ROOT := $(CURDIR)/hack/as-root.sh
# Fills the tool cache as the caller, and tells root where it is.
WITH_TOOLS := PICKET_CACHE=$$(go run ./hack/fetch-tools) && export PICKET_CACHE &&

.PHONY: build test demo generate lint clean help $(COMMANDS:%=build-%)

build: $(COMMANDS:%=build-%) ## Build Picket's programs into bin/

$(COMMANDS:%=build-%): build-%:
	go build -ldflags '-X picket.dev/picket/pkg/version.Version=$(VERSION)' -o $(call binary,$*) ./cmd/$*

test: build ## Run unit and end-to-end tests (uses sudo; narrow with PKGS and TESTFLAGS)
	@hack/prepare-machine.sh
	@test -d ../shared/conformance || echo 'The Cyclonus cases will be skipped: ../shared/conformance is absent.'
	@$(AS_ROOT) true
	$(WITH_TOOLS) go test -exec "'$(AS_ROOT)'" -count=1 -timeout=25m $(TESTFLAGS) $(PKGS)

demo: build ## Show a policy at work on two nodes (uses sudo; KEEP=1 leaves the cluster up)
	go build -o bin/picket-demo ./test/demo
	@$(WITH_TOOLS) $(AS_ROOT) bin/picket-demo $(if $(filter-out 0,$(KEEP)),--keep)

generate: ## Regenerate API code, CRDs and BPF objects (needs clang-19, llvm-19 and libbpf-dev)
	hack/update-codegen.sh
	go generate ./pkg/agent/datapath

lint: ## Run go vet and golangci-lint
	go vet ./...
	golangci-lint run ./...

clean: ## Remove bin/ and dist/
	rm -rf bin dist

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
