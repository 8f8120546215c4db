// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
#include "guard.h"
#include "verdict.h"

#define QUERY_OFFSET 16

struct query {
	struct connection connection;
	struct verdict verdict;
};

// picket_judge is never attached. It answers the query that it is run on.
SEC("tc")
int picket_judge(struct __sk_buff *skb)
{
	struct query query;
	struct view view;

	if (bpf_skb_load_bytes(skb, QUERY_OFFSET, &query, sizeof(query)) || !open_view(&view))
		return -1;
	judge(&view, &query.connection, &query.verdict);
	return bpf_skb_store_bytes(skb, QUERY_OFFSET, &query, sizeof(query), 0);
}

// The kernel lends its kfuncs only to programs with a GPL-compatible licence.
char licence[] SEC("license") = "GPL";
