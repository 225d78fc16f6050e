// Building elements. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

/** `el("p.note", {title}, "text", child)`. Children that are null or false are left out. */
export function el(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

/** Show `text`, appending where possible, so that a selection survives streaming. */
export function setText(node, text) {
  const shown = node.textContent;
  if (text === shown) return;
  if (shown && text.startsWith(shown)) node.firstChild.appendData(text.slice(shown.length));
  else node.textContent = text;
}

/**
 * Keep `parent`'s children in step with a list. `make(item)` gives `{node, update}` once for each
 * key, so focus, open folds and half-typed forms outlive an update.
 */
export function list(parent, make, keyOf = (item) => item) {
  let views = new Map();
  return (items) => {
    const kept = new Map(items.map((item) => [keyOf(item), views.get(keyOf(item)) ?? make(item)]));
    for (const [key, view] of views) if (!kept.has(key)) view.node.remove();
    views = kept;
    let next = parent.firstChild;
    for (const item of items) {
      const view = views.get(keyOf(item));
      if (view.node === next) next = next.nextSibling;
      else parent.insertBefore(view.node, next);
      view.update(item);
    }
  };
}
