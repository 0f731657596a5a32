// Bring the page up to date in place, so that focus, selection, typing and scrolling outlast a refresh.

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.ariaLabel ?? node.classList?.[0] ?? ""}`;

function morphNode(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches(".chart")) return; // Its content and classes are Plotly's.
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const chosen = fresh.selectedIndex;
  morphChildren(old, [...fresh.childNodes]);
  if (old.selectedIndex !== chosen) old.selectedIndex = chosen;
}

function morphChildren(parent, wanted) {
  const spare = new Map();
  for (const child of [...parent.childNodes].reverse()) {
    const key = keyOf(child);
    (spare.get(key) ?? spare.set(key, []).get(key)).push(child);
  }
  const kept = wanted.map((fresh) => {
    const old = spare.get(keyOf(fresh))?.pop();
    if (old) morphNode(old, fresh);
    return old ?? fresh;
  });
  for (const unwanted of [...spare.values()].flat()) unwanted.remove();
  let next = parent.firstChild;
  for (const child of kept) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Give `parent` this content. A node that has to move loses focus and selection, so they are put back. */
function morph(parent, ...content) {
  const focused = document.activeElement;
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  morphChildren(parent, [...el("", content).childNodes]);
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (!isCollapsed && anchorNode.isConnected && focusNode.isConnected) {
    const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    const ends = [...within(anchorNode, anchorOffset), ...within(focusNode, focusOffset)];
    const now = [selection.anchorNode, selection.anchorOffset, selection.focusNode, selection.focusOffset];
    if (ends.some((end, index) => end !== now[index])) selection.setBaseAndExtent(...ends);
  }
}
