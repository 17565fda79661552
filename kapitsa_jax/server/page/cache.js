// Shows what the server says of its cache: a reply's explanation, and each tier's prefix tree.

const ROW = 12; // Pixels.
const REASONS = {
  complete: "Only the last block was left.",
  new: "The rest was new.",
  diverged: "The rest differs from what was cached.",
  no_checkpoint: "There was no checkpoint in between.",
  evicted: "A deeper checkpoint had been evicted.",
  recomputing_was_faster: "Recomputing the rest was faster than reading it.",
  unreadable: "A deeper checkpoint could not be read.",
};

export function explain({ matched_tokens, resumed_at, tier, reason, diverged_in }) {
  const resumed = tier ? `resumed at ${resumed_at.toLocaleString()} from ${tier}` : "started at 0";
  const messages = diverged_in.map(({ index }) => index).join(" or ");
  const where = messages && ` It diverged in message ${messages}.`;
  return `Matched ${matched_tokens.toLocaleString()} tokens, ${resumed}. ${REASONS[reason]}${where}`;
}

export function drawTiers(tiers, element) {
  const deepest = (nodes) => Math.max(0, ...nodes.map((node) => node.position));
  const longest = deepest(Object.values(tiers).flatMap((tier) => tier.checkpoints));
  return Object.entries(tiers).map(([name, { checkpoints, truncated }]) => {
    const { length } = checkpoints;
    const count = `${truncated ? "the latest " : ""}${length} checkpoint${length === 1 ? "" : "s"}`;
    const summary = length ? `${count}, up to ${deepest(checkpoints).toLocaleString()} tokens` : "empty";
    const section = element("section", "", name);
    section.appendChild(element("h2", name)).append(element("span", summary));
    section.append(drawTree(checkpoints, longest));
    return section;
  });
}

// Position runs from left to right. A first child stays on its parent's row, and others branch off.
function drawTree(nodes, longest) {
  const [lines, dots] = [[], []];
  const x = (position) => `${(100 * position) / longest}%`;
  let rows = 0;
  const drawBelow = (parent, start, parentY) => {
    let y = parentY;
    nodes.forEach((node, index) => {
      if (node.parent !== parent) return;
      y ??= (rows++ + 0.5) * ROW;
      lines.push(shape("line", { x1: x(start), y1: parentY ?? y, x2: x(start), y2: y }));
      lines.push(shape("line", { x1: x(start), y1: y, x2: x(node.position), y2: y }));
      const dot = shape("circle", { cx: x(node.position), cy: y, r: 3.5, class: node.anchor ? "anchor" : "" });
      const label = `${node.position.toLocaleString()} tokens, used ${Math.round(node.idle_seconds)} s ago`;
      dot.appendChild(shape("title", {})).textContent = label;
      dots.push(dot);
      drawBelow(index, node.position, y);
      y = undefined;
    });
  };
  drawBelow(null, 0);
  const tree = shape("svg", { height: rows * ROW });
  tree.append(...lines, ...dots);
  return tree;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
