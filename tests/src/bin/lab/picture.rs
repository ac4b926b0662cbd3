//! The manual's picture: the real TUI on the silent master, captured from tmux and written as SVG.

use std::{fmt::Write, thread, time::Duration};

use anyhow::{Result, bail};
use kptrace_lab::{
    Lab,
    client::{Dial, Sees},
    cluster::{
        Mode,
        objects::{Pod, Service},
    },
    network::plan::Node,
    wait, watch,
};

const COLUMNS: usize = 140;
const ROWS: usize = 43;
const TMUX: &str = "env -u NO_COLOR LANG=C.UTF-8 tmux -S ~/tmux.socket -f /dev/null";
const WEB_PORT: u16 = 30080;
/// Visits to a Service that works, in each round. They give its sparkline a shape.
const VISITS: [usize; 10] = [1, 1, 2, 3, 4, 4, 2, 2, 3, 3];

const CELL_WIDTH: usize = 9;
const CELL_HEIGHT: usize = 20;
const MARGIN: usize = 14;
const BACKGROUND: &str = "#14171f";
const FOREGROUND: &str = "#d8dee9";
const PALETTE: [&str; 8] = ["#14171f", "#ff7b72", "#7ee787", "#e3b341", "#79c0ff", "#d2a8ff", "#56d4dd", "#d8dee9"];

pub fn draw() -> Result<String> {
    svg(&capture()?)
}

/// Returns the screen, with the escape sequences of its styles.
fn capture() -> Result<String> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let (name, namespace) = (String::from("web"), String::from("default"));
    let (app, node) = (name.clone(), Node::Master1);
    lab.apply_pod(Pod { name: name.clone(), namespace: namespace.clone(), app: app.clone(), node, ..Pod::default() })?;
    lab.apply_service(Service { name, namespace, app, node_port: WEB_PORT, cluster_ip: 11, ..Service::default() })?;
    lab.sync()?;
    lab.freeze(node)?;
    let host = lab.node(node);
    // The node's own pods stay reachable, as a CNI's rules leave them, so that one Service works.
    host.sh("iptables -P FORWARD DROP; iptables -F FORWARD
             iptables -A FORWARD -o cni0 -j ACCEPT; iptables -A FORWARD -i cni0 -j ACCEPT")?;
    host.sh(&format!("{TMUX} new-session -d -x {COLUMNS} -y {ROWS} '{}' watch", watch::binary()?.display()))?;
    let wait_for = |words: &str| {
        wait::until(words, || Ok(host.sh(&format!("{TMUX} capture-pane -p"))?.contains(words).then_some(())))
    };
    wait_for("Waiting for a SYN")?;
    for visits in VISITS {
        for _ in 0..visits {
            Dial::to(node.port(WEB_PORT)).expect(lab.client(), &Sees::greeting("web"))?;
        }
        lab.connect(node.node_port(), &Sees::Timeout)?;
        thread::sleep(Duration::from_secs(1));
    }
    wait_for(&format!("Failed {}", VISITS.len()))?;
    host.sh(&format!("{TMUX} capture-pane -p -e -N"))
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Style {
    colour: Option<usize>,
    is_bold: bool,
    is_faint: bool,
    is_reversed: bool,
}

impl Style {
    /// Applies the parameters of one "select graphic rendition" sequence.
    fn apply(&mut self, parameters: &str) -> Result<()> {
        let numbers = parameters.split(';').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        let mut rest = &numbers[..];
        while !rest.is_empty() {
            match *rest {
                [0, ..] => *self = Self::default(),
                [1, ..] => self.is_bold = true,
                [2, ..] => self.is_faint = true,
                [7, ..] => self.is_reversed = true,
                [code @ 30..=37, ..] => self.colour = Some(code - 30),
                [38, 5, index @ 0..8, ..] => (self.colour, rest) = (Some(index), &rest[2..]),
                [39, ..] => self.colour = None,
                [49, ..] => {}
                _ => bail!("the picture cannot show the style {parameters}"),
            }
            rest = &rest[1..];
        }
        Ok(())
    }

    fn ink(self) -> &'static str {
        self.colour.map_or(FOREGROUND, |index| PALETTE[index])
    }
}

fn svg(screen: &str) -> Result<String> {
    let (width, height) = (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN);
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}"
 font-family="'DejaVu Sans Mono', Menlo, Consolas, monospace" font-size="15" xml:space="preserve">
<title>kptrace watch on a node whose FORWARD chain drops a NodePort's SYNs</title>
<rect width="{width}" height="{height}" rx="10" fill="{BACKGROUND}"/>
"#
    );
    let mut style = Style::default();
    for (row, line) in screen.lines().enumerate() {
        let mut cells = Vec::new();
        for (index, piece) in line.split("\x1b[").enumerate() {
            let text = match piece.split_once('m').filter(|_| index > 0) {
                Some((parameters, text)) => style.apply(parameters).map(|()| text)?,
                None => piece,
            };
            cells.extend(text.chars().map(|character| (character, style)));
        }
        let mut x = MARGIN;
        let is_one_run = |(one, first): &(char, Style), (other, second): &(char, Style)| {
            first == second && (one.is_ascii() && other.is_ascii() || (*one, *other) == ('─', '─'))
        };
        for run in cells.chunk_by(is_one_run) {
            let text: String = run.iter().map(|(character, _)| character).collect();
            write_run(&mut svg, &text, run[0].1, x, MARGIN + row * CELL_HEIGHT)?;
            x += run.len() * CELL_WIDTH;
        }
        svg.push('\n');
    }
    Ok(svg + "</svg>")
}

/// Text is stretched to its cells, and borders are strokes, so that the picture holds in any font.
fn write_run(svg: &mut String, text: &str, style: Style, x: usize, y: usize) -> Result<()> {
    let width = text.chars().count() * CELL_WIDTH;
    let ink = if style.is_reversed { BACKGROUND } else { style.ink() };
    let opacity = if style.is_faint { r#" opacity=".55""# } else { "" };
    if style.is_reversed {
        let place = format!(r#"x="{x}" y="{y}" width="{width}" height="{CELL_HEIGHT}""#);
        write!(svg, r#"<rect {place} fill="{}" shape-rendering="crispEdges"/>"#, style.ink())?;
    }
    let stroke = match text.chars().next() {
        Some('─') => format!("m0 10.5h{width}"),
        Some('│') => "m4.5 0v20".into(),
        Some('╭') => "m9 10.5q-4.5 0-4.5 4.5v5".into(),
        Some('╮') => "m0 10.5q4.5 0 4.5 4.5v5".into(),
        Some('╰') => "m9 10.5q-4.5 0-4.5-4.5v-6".into(),
        Some('╯') => "m0 10.5q4.5 0 4.5-4.5v-6".into(),
        _ if text.trim().is_empty() => return Ok(()),
        _ => {
            let x = x + (text.len() - text.trim_start().len()) * CELL_WIDTH;
            let (baseline, length) = (y + 15, text.trim().chars().count() * CELL_WIDTH);
            let weight = if style.is_bold { r#" font-weight="bold""# } else { "" };
            let text = text.trim().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            let place = format!(r#"x="{x}" y="{baseline}" textLength="{length}""#);
            return Ok(write!(svg, r#"<text {place} fill="{ink}"{weight}{opacity}>{text}</text>"#)?);
        }
    };
    Ok(write!(svg, r#"<path d="M{x} {y}{stroke}" fill="none" stroke="{ink}"{opacity}/>"#)?)
}
