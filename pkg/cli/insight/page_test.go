package insight

import (
	"encoding/json"
	"html"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const (
	oddName  = `</script><img src=x onerror="document.title='run'">&amp;` + "é<!--"
	oddLabel = `"><script>document.title='run'</script>`
)

// driver uses the page in a frame as a person would, and prints what it saw.
const driver = `<!doctype html><meta charset="utf-8"><pre id="seen"></pre><script>
function drive(page) {
  const all = selector => [...page.querySelectorAll(selector)], texts = selector => all(selector).map(node => node.textContent);
  const click = title => all('#matrix button').find(button => button.title.startsWith(title)).click();
  const type = text => { page.getElementById('filter').value = text; page.getElementById('filter').dispatchEvent(new Event('input')); };
  const reason = () => [page.getElementById('reason').innerText];
  const seen = {rows: texts('th[scope=row]'), nodes: texts('.node title'), edges: texts('.edge title')};
  click('shop/web to shop/db');
  seen.denied = reason();
  all('.edge').find(edge => edge.textContent.startsWith('shop/backup to')).dispatchEvent(new Event('click'));
  seen.partial = reason();
  click('edge/gateway to odd/');
  seen.odd = reason();
  type('app=backup');
  seen.filtered = texts('th[scope=row]');
  type('<img');
  seen.summary = texts('#summary');
  seen.intruders = all('img, script').map(node => node.tagName).concat(page.title);
  seen.colour = [getComputedStyle(page.querySelector('button.all')).backgroundColor];
  document.getElementById('seen').textContent = JSON.stringify(seen);
}
</script><iframe src="matrix.html" onload="drive(this.contentDocument)"></iframe>`

func TestThePageInABrowser(t *testing.T) {
	if _, err := exec.LookPath("chromium"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
	objects := read(t, shop) + strings.Replace(pod("odd", "NAME", "note: "+quote(oddLabel), "10.244.1.1"), "NAME", quote(oddName), 1) +
		strings.Replace(policy(quote(oddName), "ingress: [{}]"), "shop", "odd", 1)
	dir := t.TempDir()
	write(t, dir, "matrix.html", run(t, 0, objects, "matrix -o html -f -"))
	// No name resolves, so the page can have no help from outside.
	browser := exec.CommandContext(t.Context(), "chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--allow-file-access-from-files", "--user-data-dir="+dir+"/profile",
		"--dump-dom", "file://"+write(t, dir, "driver.html", driver))
	// Root cannot have Chromium's sandbox.
	if os.Geteuid() == 0 {
		browser.Args = slices.Insert(browser.Args, 1, "--no-sandbox")
	}
	browser.Env = append(os.Environ(), "HOME="+dir)
	dom, err := browser.Output()
	if err != nil {
		t.Fatal(err)
	}
	var seen map[string][]string
	printed := regexp.MustCompile(`<pre id="seen">(.*)</pre>`).FindSubmatch(dom)
	if printed == nil || json.Unmarshal([]byte(html.UnescapeString(string(printed[1]))), &seen) != nil {
		t.Fatalf("the page could not be used:\n%s", dom)
	}

	groups := []string{"edge/gateway", "monitoring/prometheus", "odd/" + oddName, "shop/api", "shop/backup", "shop/db", "shop/web", "outside", "203.0.113.0/24", "203.0.113.128/25"}
	for key, expected := range map[string][]string{
		"rows": groups, "nodes": groups, "filtered": {"shop/backup", "shop/db"},
		"summary":   {"1 of 10 match; 5 more connect to them."},
		"intruders": {"SCRIPT", "SCRIPT", "Picket: who can reach whom"},
		"colour":    {"rgb(253, 238, 211)"},
	} {
		if !slices.Equal(seen[key], expected) {
			t.Errorf("%s: got %q, want %q", key, seen[key], expected)
		}
	}
	want(t, strings.Join(seen["edges"], "\n"), "shop/web to shop/api: TCP/9000", "!shop/web to shop/db")
	want(t, seen["denied"][0], "shop/web → shop/db: denied", "denied\tall\tno rule allows it; isolated by NetworkPolicy shop/db, default-deny")
	want(t, seen["partial"][0], "TCP/5432*", "NetworkPolicy shop/backup egress[0]", "isolated by NetworkPolicy shop/backup, default-deny")
	want(t, seen["odd"][0], "note="+oddLabel, "NetworkPolicy odd/"+oddName+" ingress[0]")
}
