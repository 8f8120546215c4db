groups:
  - name: picket
    rules:
      - alert: PicketNoLeader
        expr: absent(picket_controller_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Picket controller leads.
          description: The last verdicts hold, but policy changes and new pods are not published. Run kubectl picket status.
      - alert: PicketAgentDown
        expr: up{job="picket-agent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Picket's agent on {{ $labels.node }} is down.
          description: The node keeps its last verdicts and starts no pod. Run kubectl picket status.
      - alert: PicketNodeUnhealthy
        expr: picket_agent_condition == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.type }} is false on {{ $labels.node }}."
          description: The node cannot keep every guarantee. kubectl picket status gives the cause.
      - alert: PicketNodeLags
        expr: picket_agent_checkpoint_seq < on() group_left() max(picket_controller_checkpoint_seq offset 1m)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} enforces policies that are over a minute out of date."
          description: Check that its agent reaches the API server.
      - alert: PicketSlowPropagation
        expr: histogram_quantile(0.99, sum by (le) (rate(picket_agent_propagation_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Changes take over 5 seconds to reach the nodes.
          description: Check the API server's latency, picket_controller_backlog, and the nodes' clocks.
      - alert: PicketPolicyFaulty
        expr: picket_controller_faulty_policies > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} policies are not enforced as written."
          description: They allow no more than they should, but may allow less. kubectl picket status names them.
      - alert: PicketPodsOmitted
        expr: picket_controller_omitted_pods > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods are too large to publish."
          description: Policies that select them as peers do not admit them.
      - alert: PicketTablesNearlyFull
        expr: picket_agent_table_pressure_ratio > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Picket's tables on {{ $labels.node }} are {{ $value | humanizePercentage }} full.
          description: A policy that does not fit only isolates its pods.
      - alert: PicketPodsMissedThePlugin
        expr: picket_agent_adopted_pods > picket_agent_adopted_pods offset 15m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} started without picket-cni.
          description: They were open until the agent found them. Check that the agent's CNI folders are the runtime's.
