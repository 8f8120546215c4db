package cniconf

import (
	"encoding/json"
	"os"
	"path/filepath"
	"time"
)

// AbandonAfter is how long a node must have had no agent pod, running or not,
// before the plugin concludes that Picket was deleted behind its back. A rollout
// replaces the pod within seconds.
const AbandonAfter = 5 * time.Minute

// Receipt lies beside the plugin's binary. It lets the plugin tell an agent that
// is down, for which pods must wait, from one that will never come back.
type Receipt struct {
	// Removed means that Picket was uninstalled.
	Removed bool `json:"removed,omitempty"`
	// AgentPods matches the log folders of the agent's pods. kubelet has one
	// for each pod of the node, even if its image is missing or it crashes.
	AgentPods string `json:"agentPods,omitempty"`
}

// AgentPods returns Receipt.AgentPods for the agent's DaemonSet.
func AgentPods(namespace, daemonSet string) string {
	return "/var/log/pods/" + namespace + "_" + daemonSet + "-*"
}

// AbsenceFile is the file, beside the agent's socket, whose age says how long
// the node has had no agent pod.
func AbsenceFile(socket string) string {
	return filepath.Join(filepath.Dir(socket), "no-agent-pod")
}

func receiptPath(binary string) string { return binary + ".receipt" }

func (r Receipt) write(binary string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	_, err = replace(receiptPath(binary), data, 0o644)
	return ignoreAbsent(err)
}

// Uninstalled reports whether the agent that installed a binary has gone for
// good. In any doubt it has not.
func Uninstalled(binary, socket string) bool {
	var receipt Receipt
	data, err := os.ReadFile(receiptPath(binary))
	if err != nil || json.Unmarshal(data, &receipt) != nil {
		return false
	}
	if receipt.Removed || receipt.AgentPods == "" {
		return receipt.Removed
	}
	absence := AbsenceFile(socket)
	agentPods, err := filepath.Glob(receipt.AgentPods)
	// With no pod's folder at all, kubelet keeps its logs somewhere else.
	anyPods, _ := os.ReadDir(filepath.Dir(receipt.AgentPods))
	if err != nil || len(agentPods) > 0 || len(anyPods) == 0 {
		_ = os.Remove(absence)
		return false
	}
	if info, err := os.Stat(absence); err == nil {
		return time.Since(info.ModTime()) > AbandonAfter
	}
	// If these fail, the next call tries again.
	_ = os.MkdirAll(filepath.Dir(absence), 0o700)
	_ = os.WriteFile(absence, nil, 0o600)
	return false
}
