//! Labelled paragraphs that wrap and scroll.

use model::text::printable;
use ratatui::{
    buffer::Buffer,
    layout::Rect,
    style::Style,
    text::{Line, Span},
    widgets::{Block, Widget},
};

use super::theme::{self, ACCENT, span};

const CONTINUATION: &str = " \\";

pub struct Page {
    width: usize,
    lines: Vec<Line<'static>>,
}

impl Page {
    pub fn new(frame: &Block, area: Rect) -> Self {
        Self { width: frame.inner(area).width.into(), lines: Vec::new() }
    }

    pub fn gap(&mut self) {
        self.lines.push(Line::default());
    }

    /// Wraps `text` to the right of `margin`, which is on the first line only.
    pub fn paragraph(&mut self, margin: Vec<Span<'static>>, text: &str, style: Style) {
        let text = printable(text);
        let options = textwrap::Options::new(self.room(&margin)).word_splitter(textwrap::WordSplitter::NoHyphenation);
        self.hang(margin, textwrap::wrap(&text, options).into_iter().map(|line| span(line, style)));
    }

    /// Wraps a command so that a shell still reads it as one, if each of its words fits on a line.
    pub fn command(&mut self, margin: Vec<Span<'static>>, command: &str, style: Style) {
        let (command, room) = (printable(command), self.room(&margin));
        let mut lines: Vec<String> = Vec::new();
        for word in shell_words(&command) {
            let fits = |line: &&mut String| Span::raw(format!("{line} {word}{CONTINUATION}")).width() <= room;
            match lines.last_mut().filter(fits) {
                Some(line) => *line += &format!(" {word}"),
                None => {
                    lines.last_mut().into_iter().for_each(|line| *line += CONTINUATION);
                    lines.push(word.into());
                }
            }
        }
        let wrapped = lines.iter().flat_map(|line| textwrap::wrap(line, room));
        self.hang(margin, wrapped.map(|line| span(line, style)));
    }

    /// Returns how many lines it can scroll. `keys` are those that scroll it.
    pub fn draw(self, mut frame: Block, scroll: usize, keys: &str, area: Rect, buffer: &mut Buffer) -> usize {
        let inner = frame.inner(area);
        let reach = self.lines.len().saturating_sub(inner.height.into());
        let scroll = scroll.min(reach);
        if reach > 0 {
            let words =
                if scroll < reach { format!("↓ {} more", reach - scroll) } else { format!("↑ {scroll} more") };
            frame = frame.title_bottom(theme::title([span(format!("{words} ({keys})"), ACCENT)]).right_aligned());
        }
        frame.render(area, buffer);
        self.lines.iter().skip(scroll).zip(inner.rows()).for_each(|(line, row)| theme::put(line, row, buffer));
        reach
    }

    pub fn height(&self) -> usize {
        self.lines.len()
    }

    fn room(&self, margin: &[Span]) -> usize {
        self.width.saturating_sub(margin.iter().map(Span::width).sum()).max(8)
    }

    fn hang(&mut self, margin: Vec<Span<'static>>, texts: impl Iterator<Item = Span<'static>>) {
        let indent = vec![Span::raw(" ".repeat(margin.iter().map(Span::width).sum()))];
        let margins = [margin].into_iter().chain(std::iter::repeat(indent));
        self.lines.extend(margins.zip(texts).map(|(margin, text)| Line::from_iter(margin.into_iter().chain([text]))));
    }
}

/// Splits at the spaces where a shell allows a line to be continued, and keeps the quotes.
fn shell_words(command: &str) -> impl Iterator<Item = &str> {
    let (mut quote, mut is_escaped, mut is_comment, mut previous) = (None, false, false, ' ');
    command.split(move |character| {
        let starts_word = std::mem::replace(&mut previous, character) == ' ';
        match (quote, character) {
            _ if std::mem::take(&mut is_escaped) || is_comment => {}
            (None | Some('"'), '\\') => is_escaped = true,
            (None, '\'' | '"') => quote = Some(character),
            (Some(open), _) if open == character => quote = None,
            (None, '#') => is_comment = starts_word,
            (None, ' ') => return true,
            _ => {}
        }
        false
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_command_means_the_same_to_a_shell() {
        let command = r#"iptables -I FORWARD -m comment --comment 'kubernetes forwarding rules' -j "a \" b" c\ d"#;
        for width in 36..80 {
            let mut page = Page { width, lines: Vec::new() };
            page.command(vec![Span::raw("Fix ")], command, Style::new());
            assert!(page.lines.len() > 1 && page.lines.iter().all(|line| line.width() <= width));
            let copied = page.lines.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n");
            // A shell removes each continuation before it splits the words.
            assert!(!copied.replace("\\\n", "").contains('\n'));
            assert_eq!(shlex::split(&copied.replace("\\\n", "")[4..]), shlex::split(command));
        }
    }
}
