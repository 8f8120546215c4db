'use strict';
// Shows answers that were worked out already. Names reach the page only as text
// nodes and attribute values. The filter and the chosen cell live in the URL.
const data = JSON.parse(document.getElementById('data').textContent);
const INGRESS = 0, EGRESS = 1, MOST_SHOWN = 60, MOST_EDGES = 600;
const byId = id => document.getElementById(id);
const everyone = data.groups.flatMap((group, index) => group ? [index] : []);
const connections = data.rows.flat().reduce((sum, run) => sum + (run ? run[1] - run[0] : 0), 0);
const name = index => data.groups[index].name;
const labels = index => Object.entries(data.groups[index].labels ?? {}).map(pair => pair.join('='));
const isAddresses = index => data.groups[index].kind === 'Addresses';

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    key === 'onclick' ? node.addEventListener('click', value) : node.setAttribute(key, value);
  }
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(byId('graph').namespaceURI, tag), attributes, children);

const state = () => new URLSearchParams(location.hash.slice(1));
function update(changes) {
  const next = state();
  for (const [key, value] of Object.entries(changes)) next.set(key, value);
  history.replaceState(null, '', '#' + next);
  render();
}
const choose = (from, to) => () => update({from: name(from), to: name(to)});

function ports(from, to) {
  const run = data.rows[from]?.find(([first, end]) => first <= to && to < end);
  return run ? data.texts[run[2]] : '';
}
const shade = text => !text ? 'none' : text.startsWith('all') ? 'all' : 'some';

// A cell is blank if no connection can stand for it, or it is outside the namespace asked for.
function applies(from, to) {
  const inScope = index => data.groups[index].namespace === data.scope;
  const has = (line, index) => line.starts[index] < line.starts[index + 1];
  return !(isAddresses(from) && isAddresses(to)) && !(from === to && data.groups[from].kind === 'Pod') &&
    (!data.scope || inScope(from) || inScope(to)) && data.lines.some(line => has(line, from) && has(line, to));
}

// select returns the groups that match any word, and then those that they have connections with.
function select(filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  const matched = everyone.filter(index => !words.length ||
    [name(index), ...labels(index)].some(text => words.some(word => text.toLowerCase().includes(word))));
  const chosen = new Set(matched);
  const near = matched.length > MOST_SHOWN ? [] :
    everyone.filter(other => !chosen.has(other) && matched.some(index => ports(index, other) || ports(other, index)));
  return {chosen, near, shown: [...matched, ...near].slice(0, MOST_SHOWN).sort((a, b) => a - b)};
}

function drawTable(shown, cell) {
  const heading = index => {
    const slash = isAddresses(index) ? -1 : name(index).indexOf('/');
    return html('th', {scope: 'col', title: name(index)}, html('small', {}, name(index).slice(0, slash + 1)), name(index).slice(slash + 1));
  };
  const button = (from, to) => html('button', {
    class: shade(ports(from, to)), 'aria-pressed': from === cell.from && to === cell.to, onclick: choose(from, to),
    title: `${name(from)} to ${name(to)}: ${ports(from, to) || 'denied'}`,
  }, ports(from, to) || '·');
  const hadFocus = byId('matrix').contains(document.activeElement);
  byId('matrix').replaceChildren(
    html('tr', {}, html('th', {scope: 'col'}, html('small', {}, 'from ↓  to →')), ...shown.map(heading)),
    ...shown.map(from => html('tr', {}, html('th', {scope: 'row', title: name(from)}, name(from)),
      ...shown.map(to => html('td', {}, applies(from, to) ? button(from, to) : '')))));
  if (hadFocus) byId('matrix').querySelector('[aria-pressed=true]')?.focus();
}

function drawGraph(shown, chosen, cell) {
  const crowded = shown.length > 16, radius = Math.max(170, shown.length * 4), margin = 190;
  const namespaces = [...new Set(shown.map(index => data.groups[index].namespace))];
  const places = new Map(shown.map((index, i) => {
    const angle = 2 * Math.PI * (i + (shown.length % 4 ? 0 : .5)) / shown.length - Math.PI / 2;
    return [index, {angle, x: radius * Math.cos(angle), y: radius * Math.sin(angle)}];
  }));
  const edge = (from, to) => {
    const a = places.get(from), b = places.get(to);
    // Bent to one side, so that the two directions do not overlap.
    const bend = {x: (a.x + b.x) * .35 + (b.y - a.y) * .1, y: (a.y + b.y) * .35 - (b.x - a.x) * .1};
    const gap = 12 / Math.hypot(bend.x - b.x, bend.y - b.y);
    return svg('path', {
      class: `edge ${shade(ports(from, to))}` + (from === cell.from && to === cell.to ? ' chosen' : ''),
      d: `M${a.x},${a.y} Q${bend.x},${bend.y} ${b.x + (bend.x - b.x) * gap},${b.y + (bend.y - b.y) * gap}`,
      'marker-end': 'url(#arrow)', onclick: choose(from, to),
    }, svg('title', {}, `${name(from)} to ${name(to)}: ${ports(from, to)}`));
  };
  const node = index => {
    const {angle, x, y} = places.get(index), left = x < -1;
    const hue = 215 + 77 * namespaces.indexOf(data.groups[index].namespace);
    const place = crowded ?
      {transform: `rotate(${angle * 180 / Math.PI + (left ? 180 : 0)})`, x: left ? -13 : 13, y: 4, 'text-anchor': left ? 'end' : 'start'} :
      {x: 14 * Math.cos(angle), y: 4 + 18 * Math.sin(angle), 'text-anchor': Math.abs(x) < 1 ? 'middle' : left ? 'end' : 'start'};
    return svg('g', {class: 'node', transform: `translate(${x},${y})`, onclick: () => update({filter: name(index)})},
      svg('title', {}, name(index)),
      svg('circle', {r: 8, fill: isAddresses(index) ? '#8a94a3' : `hsl(${hue} 60% 52%)`}),
      svg('text', place, name(index).length > 22 ? '…' + name(index).slice(-21) : name(index)));
  };
  const pairs = shown.flatMap(from => shown.filter(to => from !== to && ports(from, to) && (chosen.has(from) || chosen.has(to))).map(to => [from, to]));
  const wide = radius + margin, high = radius + (crowded ? margin : 36);
  byId('graph').classList.toggle('crowded', crowded);
  byId('graph').setAttribute('viewBox', `${-wide} ${-high} ${2 * wide} ${2 * high}`);
  byId('graph').replaceChildren(
    svg('marker', {id: 'arrow', viewBox: '0 0 10 10', refX: 7, refY: 5, markerWidth: 11, markerHeight: 11, markerUnits: 'userSpaceOnUse', orient: 'auto'},
      svg('path', {d: 'M0,1 L10,5 L0,9 z'})),
    ...(pairs.length > MOST_EDGES ? [svg('text', {'text-anchor': 'middle'}, `${pairs.length} connections: filter to see them`)] : pairs.map(pair => edge(...pair))),
    ...shown.map(node));
}

// rulings lists what the rules of one group's pods make of another group.
function rulings(subject, peer, direction) {
  const found = new Map();
  for (const {starts, members} of data.lines) {
    for (const member of members.slice(starts[subject], starts[subject + 1])) {
      data.steps[member[direction]].forEach(([start, outcome], i, steps) => {
        if (Math.max(start, starts[peer]) < Math.min(steps[i + 1]?.[0] ?? Infinity, starts[peer + 1])) {
          for (const ruling of data.outcomes[outcome]) found.set(ruling.join(), ruling.map(text => data.texts[text]));
        }
      });
    }
  }
  return [...found.values()];
}

function drawReason({from, to}) {
  if (from === undefined || to === undefined || !applies(from, to)) {
    byId('reason').replaceChildren(html('p', {}, 'Choose a cell or an arrow to see the rules behind it.'));
    return;
  }
  const side = (title, subject, peer, direction) => {
    const {kind, except} = data.groups[subject];
    const about = except ? 'Addresses, except ' + except.join(', ') : [kind, ...labels(subject)].join(' · ');
    return [html('h3', {}, title + name(subject)), html('p', {}, about),
      html('table', {}, ...rulings(subject, peer, direction).map(([verdict, ports, why]) =>
        html('tr', {}, html('td', {class: verdict}, verdict), html('td', {}, ports), html('td', {}, why))))];
  };
  const open = ports(from, to);
  byId('reason').replaceChildren(
    html('h2', {}, `${name(from)} → ${name(to)}: `, html('span', {class: open ? 'allowed' : 'denied'}, open || 'denied')),
    ...side('Egress from ', from, to, EGRESS), ...side('Ingress to ', to, from, INGRESS));
}

function render() {
  const filter = state().get('filter') ?? '';
  const named = key => everyone.find(index => name(index) === state().get(key));
  const cell = {from: named('from'), to: named('to')}, {chosen, near, shown} = select(filter);
  if (byId('filter').value !== filter) byId('filter').value = filter;
  byId('summary').textContent = (filter.trim() ? `${chosen.size} of ${everyone.length} match; ${near.length} more connect to them.` : `${everyone.length} rows, ${connections} open connections.`) +
    (chosen.size + near.length > shown.length ? ` The first ${shown.length} are shown: filter to see others.` : '');
  drawTable(shown, cell);
  drawGraph(shown, chosen, cell);
  drawReason(cell);
}

byId('filter').addEventListener('input', event => update({filter: event.target.value}));
addEventListener('hashchange', render);
render();
