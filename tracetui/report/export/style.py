"""The page's style sheet. It names no font, image or other file that would have to be fetched."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #fff; --panel: #f6f7f9; --line: #d8dce3; --text: #1c2128; --muted: #5c6672;
  --good: #1a7f37; --bad: #cf222e; --warning: #a35c00; --blue: #0b62d6; --teal: #087b86;
  --amber: #f0b23e;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1318; --panel: #181d24; --line: #303843; --text: #e3e8ee; --muted: #939eab;
    --good: #4ac26b; --bad: #ff7b72; --warning: #e3a93c; --blue: #68aaff; --teal: #4cc7d2;
    --amber: #c08a24;
  }
}
* { box-sizing: border-box; }
body {
  margin: 0 auto; padding: 2rem 1.25rem; max-width: 66rem; overflow-wrap: anywhere;
  background: var(--page); color: var(--text); font: 15px/1.5 system-ui, sans-serif;
}
h1 { font-size: 1.45rem; line-height: 1.3; margin: .6rem 0 1.2rem; }
h2 { font-size: 1.1rem; margin: 2rem 0 .7rem; padding-bottom: .3rem;
     border-bottom: 1px solid var(--line); }
li p { margin: 0; }
p { margin: .5rem 0; }
code, pre, .tree, svg { font: 13px/1.5 ui-monospace, Menlo, Consolas, monospace; }
p code, li code { background: var(--panel); padding: .1em .3em; border-radius: 4px; }
pre { background: var(--panel); border: 1px solid var(--line); border-radius: 6px;
      padding: .7rem .9rem; margin: .6rem 0; overflow-x: auto; }
footer { margin-top: 2.5rem; font-size: .85rem; }
summary { cursor: pointer; }

.strong, span.bad { font-weight: 700; }
.muted, .recorded, footer, th, dt { color: var(--muted); }
.good, .equal { color: var(--good); }
.bad, .origin { color: var(--bad); }
.warning, .downstream, .received, .unreadable, .b { color: var(--warning); }
.healed, .note, .waived { color: var(--teal); }
.only-a, .only-b, .a { color: var(--blue); }

.badge { border: 1.5px solid; border-radius: 1em; padding: .15em .8em; font-size: .8rem;
         font-weight: 700; letter-spacing: .06em; text-transform: uppercase; }
.checkpoints thead { display: none; }
.checkpoints tbody { display: grid; gap: .6rem;
                     grid-template-columns: repeat(auto-fit, minmax(10.5rem, 1fr)); }
.checkpoints tr { background: var(--panel); border-top: 3px solid var(--muted);
                  border-radius: 0 0 6px 6px; padding: .5rem .75rem .6rem; }
.checkpoints tr:has(.good) { border-color: var(--good); }
.checkpoints tr:has(.bad) { border-color: var(--bad); }
.checkpoints td { display: block; border: 0; padding: 0; }
.checkpoints td:first-child { color: var(--muted); font-size: .88em; }
.checkpoints .good::before { content: "✓ "; }
.checkpoints .bad::before { content: "✗ "; }
.checkpoints .muted::before { content: "○ "; }
dl { display: flex; flex-wrap: wrap; gap: .4rem 1.8rem; margin: .5rem 0; }
dt { font-size: .8rem; }
dd { margin: 0; }

.scrolls { overflow-x: auto; margin: .6rem 0; }
table { border-collapse: collapse; min-width: 100%; overflow-wrap: break-word; }
th, td { text-align: left; vertical-align: baseline; padding: .3rem 1rem .3rem 0;
         border-bottom: 1px solid var(--line); }
th { font-size: .8rem; font-weight: 600; }
td > span:first-child { white-space: nowrap; }
td > code.muted { font-size: 11px; }
.settings code { overflow-wrap: anywhere; }
.settings td { min-width: 7rem; }

svg { display: block; width: 100%; min-width: 44rem; font-size: 12px; }
svg text, svg rect, svg circle { fill: currentColor; }
svg path { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round;
           stroke-linecap: round; }
svg path.a { stroke-width: 2.4; }
svg path.b { color: var(--amber); stroke-dasharray: 5 5; }
svg path.grid { color: var(--line); stroke-width: 1; }
svg path.origin, svg path.muted { stroke-width: 1; stroke-dasharray: 3 3; }
svg rect.equal, svg rect.recorded { opacity: .25; }
svg rect.downstream, svg rect.received { fill: var(--amber); }
svg rect.received { opacity: .55; }
svg rect.hover { opacity: 0; }
svg rect.hover:hover { opacity: .1; }
svg text.inside { color: var(--text); font-weight: 700; }
svg rect.origin + text, svg rect.healed + text, svg rect.only-a + text, svg rect.only-b + text,
svg rect.unreadable + text { color: var(--page); }
.legend span { margin-right: 1.2rem; white-space: nowrap; font-size: .88rem; }

.tree .children { margin-left: .45rem; padding-left: .9rem; border-left: 1px solid var(--line); }
.tree .leaf { padding-left: 1.06em; }
.tree summary:hover { background: var(--panel); }
.tree b { display: inline-block; width: 1.4em; }
.tree .children > dl, .tree .children > .scrolls { margin: .3rem 0 .6rem; }
"""
