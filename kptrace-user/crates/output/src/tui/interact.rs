//! The loop that draws and answers keys.

use std::{
    io::{self, BufWriter},
    mem::ManuallyDrop,
    path::Path,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use host::logging;
use jiff::Timestamp;
use model::report::Report;
use ratatui::{
    Terminal,
    backend::CrosstermBackend,
    crossterm::event::{self, Event, KeyEventKind},
};

use super::{
    lock,
    scene::Scene,
    terminal::{self, State},
    view::{Request, View},
    widgets,
};
use crate::stats::{Snapshot, Stats};
use crate::{RuleTraceSwitch, story::Look};

const REFRESH: Duration = Duration::from_millis(250);

/// Returns when the user quits, or the terminal has been given back.
pub fn run(stats: &Mutex<Stats>, switch: Option<&RuleTraceSwitch>) -> io::Result<()> {
    // Dropping it would write to a terminal that is no longer ours.
    let mut screen =
        ManuallyDrop::new(Terminal::new(CrosstermBackend::new(BufWriter::with_capacity(1 << 16, io::stdout())))?);
    let (mut view, has_colour) = (View::default(), Look::for_stdout().has_colour);
    let (mut snapshot, mut due) = (take_snapshot(stats), Instant::now() + REFRESH / 5);
    let mut scene = Scene::new(&snapshot, &view);
    loop {
        let messages = logging::messages();
        let drawn = terminal::if_open(|is_blank| {
            if is_blank {
                // This forgets the last frame, so that the next is drawn whole.
                screen.swap_buffers();
            }
            let draw = |frame: &mut ratatui::Frame| {
                let context = widgets::Context { snapshot: &snapshot, scene: &scene, view: &view, messages: &messages };
                let reach = widgets::draw(frame, context, has_colour);
                view.limit_scroll(reach);
            };
            screen.draw(draw).map(drop)
        });
        match drawn.transpose()? {
            Some(()) => {}
            None if terminal::state() == State::Closed => return Ok(()),
            // The keys are the shell's for now.
            None => {
                thread::sleep(REFRESH / 5);
                continue;
            }
        }
        let was_paused = view.is_paused;
        let mut wait = due.saturating_duration_since(Instant::now());
        let mut has_acted = false;
        // Keys that have piled up share one frame, so that a held key never runs on after its release.
        while event::poll(wait)? {
            if let Event::Key(key) = event::read()?
                && key.kind != KeyEventKind::Release
            {
                match view.press(key, &scene) {
                    Some(Request::Quit) => return Ok(()),
                    Some(Request::Save(report)) => view.notice = Some(save(&report)),
                    Some(Request::SwitchRuleTrace) => view.notice = Some(switch_rule_trace(switch, &snapshot).into()),
                    None => {}
                }
                scene = Scene::new(&snapshot, &view);
            }
            (wait, has_acted) = (Duration::ZERO, true);
        }
        // A key's frame does not wait for a refresh, unless keys have kept that away for long.
        let grace = if has_acted { REFRESH } else { Duration::ZERO };
        if Instant::now() >= due + grace || was_paused && !view.is_paused {
            due = Instant::now() + REFRESH;
            if !view.is_paused {
                snapshot = take_snapshot(stats);
                scene = Scene::new(&snapshot, &view);
            }
        }
    }
}

fn take_snapshot(stats: &Mutex<Stats>) -> Snapshot {
    lock(stats).snapshot(Timestamp::now())
}

/// Says what that means.
fn switch_rule_trace(switch: Option<&RuleTraceSwitch>, snapshot: &Snapshot) -> &'static str {
    let is_on = snapshot.tracing.setup.as_ref().is_some_and(|setup| setup.rule_trace);
    switch.inspect(|switch| switch.set(!is_on));
    match switch {
        Some(_) if is_on => "Removing kptrace's nftables table",
        Some(_) => "Adding an nftables table. Do not save the ruleset until t has removed it",
        None if snapshot.timeline.is_replay => "A replay cannot trace rules",
        None => "Tracing rules adds an nftables table, which --read-only and --no-hooks forbid",
    }
}

/// Says how it went.
fn save(report: &Report) -> String {
    match crate::markdown::save(report, Path::new("")) {
        Ok(path) => {
            logging::say(&format!("saved {}", std::path::absolute(&path).as_ref().unwrap_or(&path).display()));
            format!("Saved {}", path.display())
        }
        Err(error) => format!("Cannot save in the current directory: {error}"),
    }
}
