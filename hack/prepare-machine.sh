#!/bin/sh
# Gives the end-to-end tests what they need beyond Go: the programs that
# kube-proxy drives, and netfilter for bridges.
set -eu
PATH=$PATH:/usr/sbin:/sbin
as_root=$(dirname "$0")/as-root.sh

if ! command -v iptables >/dev/null || ! command -v nft >/dev/null; then
	if ! command -v apt-get >/dev/null; then
		echo "The tests run kube-proxy: install the iptables and nftables packages." >&2
		exit 1
	fi
	echo "Installing iptables and nftables, for kube-proxy"
	"$as_root" apt-get update -qq
	"$as_root" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends iptables nftables
fi

if [ ! -d /proc/sys/net/bridge ]; then
	echo "Loading br_netfilter, for bridged nodes"
	"$as_root" modprobe br_netfilter
fi
