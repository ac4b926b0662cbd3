//! Lays the screen out. Each widget draws from a [`Context`], and changes nothing.

mod attempts;
mod causes;
mod endpoints;
mod footer;
mod header;
mod help;
mod page;
mod panes;
mod services;
mod sparkline;
mod story;
mod table;
mod theme;
mod waiting;
mod warnings;

use host::logging::Message;
use ratatui::{
    Frame,
    buffer::Buffer,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::Color,
};

use super::{
    scene::Scene,
    view::{Mode, View},
};
use crate::stats::Snapshot;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub scene: &'a Scene,
    pub view: &'a View,
    pub messages: &'a [Message],
}

/// Returns how many lines the story, or the page, can scroll.
pub fn draw(frame: &mut Frame, context: Context, has_colour: bool) -> usize {
    let (area, buffer) = (frame.area(), frame.buffer_mut());
    let (header, warning) = (header::lines(context, area.width), warnings::latest(context));
    let heights = [Length(header.len() as u16), Fill(1), Length(warning.is_some().into()), Length(1)];
    let [top, body, above_footer, bottom] = Layout::vertical(heights).areas(area);
    header.iter().zip(top.rows()).for_each(|(line, row)| theme::put(line, row, buffer));
    let reach = draw_body(context, body, buffer);
    warning.iter().for_each(|line| theme::put(line, above_footer, buffer));
    theme::put(&footer::line(context, area.width), bottom, buffer);
    if !has_colour {
        buffer.content.iter_mut().for_each(|cell| _ = cell.set_fg(Color::Reset));
    }
    reach
}

fn draw_body(context: Context, area: Rect, buffer: &mut Buffer) -> usize {
    match context.view.mode {
        Mode::Help => help::draw(context, area, buffer),
        Mode::Warnings => warnings::draw(context, area, buffer),
        Mode::Story(_) => story::draw(context, theme::sheet(), area, buffer),
        Mode::Panes if context.snapshot.groups.is_empty() => waiting::draw(context, area, buffer),
        Mode::Panes => panes::draw(context, area, buffer),
    }
}
