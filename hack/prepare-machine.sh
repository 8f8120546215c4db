#!/bin/sh
# Gives the end-to-end tests what they need beyond Go: the programs that
# kube-proxy drives, and netfilter for bridges. With the argument "cluster",
# also what kubelet runs pods with.
set -eu
PATH=$PATH:/usr/sbin:/sbin
as_root=$(dirname "$0")/as-root.sh

missing=
command -v iptables >/dev/null || missing="$missing iptables"
command -v nft >/dev/null || missing="$missing nftables"
if [ "${1:-}" = cluster ]; then
	command -v containerd >/dev/null || missing="$missing containerd"
	command -v runc >/dev/null || missing="$missing runc"
	# ldd succeeds only on a dynamically linked program, which cannot run alone in an image.
	if ! busybox=$(command -v busybox) || ldd "$busybox" >/dev/null 2>&1; then
		missing="$missing busybox-static"
	fi
fi
if [ -n "$missing" ]; then
	if ! command -v apt-get >/dev/null; then
		echo "The tests need these packages:$missing" >&2
		exit 1
	fi
	echo "Installing$missing"
	"$as_root" apt-get update -qq
	# shellcheck disable=SC2086 # one word a package
	"$as_root" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing
fi

if [ ! -d /proc/sys/net/bridge ]; then
	echo "Loading br_netfilter, for bridged nodes"
	"$as_root" modprobe br_netfilter
fi
