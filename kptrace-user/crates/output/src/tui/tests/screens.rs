//! Each view, on a small terminal and on a large one.

use host::logging::Message;
use model::{
    report::{Loss, StatusEvent},
    text::is_unprintable,
};
use ratatui::style::Color;

use super::{Bench, records::*};
use crate::{story::Look, tui::exit_summary};

const SMALL: (u16, u16) = (80, 24);
const LARGE: (u16, u16) = (200, 50);
const VIEWS: [(&str, &str); 9] = [
    ("services", ""),
    ("endpoints", "2"),
    ("causes", "3j"),
    ("attempts", "4j"),
    ("attempts_of_endpoint", "2\n"),
    ("story", "d"),
    ("filter", "pf/30999"),
    ("no_match", "/nothing\n"),
    ("help", "?"),
];

fn check(name: &str, bench: &Bench) {
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        for size @ (width, height) in [SMALL, LARGE] {
            insta::assert_snapshot!(format!("{name}_{width}x{height}"), bench.screen(size));
        }
    });
}

fn after(keys: &str) -> Bench {
    let mut bench = Bench::live(incident());
    bench.press(keys);
    bench
}

#[test]
fn each_view() {
    VIEWS.into_iter().for_each(|(name, keys)| check(name, &after(keys)));
}

#[test]
fn an_empty_screen_says_what_it_waits_for() {
    let hints = vec!["Port 30080 has 2 established connections and no new ones.".into()];
    check("waiting", &Bench::live([status(StatusEvent::Silence { summary: "no SYN".into(), hints })]));
}

#[test]
fn trouble_shows_in_the_header_and_as_warnings() {
    let reason = "cannot use the API server: connection refused. Services come from kube-proxy's rules";
    let lost = Loss { events: 12, ..Loss::default() };
    let mut bench = after("");
    bench.add([status(StatusEvent::ApiLost { reason: reason.into() }), status(StatusEvent::Lost { lost })]);
    bench.messages.push(Message { text: reason.into(), is_warning: true, times: 2 });
    check("trouble", &bench);
    bench.press("w");
    check("warnings", &bench);
}

#[test]
fn a_replay_shows_all_of_its_time() {
    let old = (0..40).map(|number| attempt(dropped(number, i64::from(number * number))));
    check("replay", &Bench::new(true, old));
}

#[test]
fn the_causes_are_printed_on_leaving() {
    let printed = exit_summary::causes(&after("").stats, Look { width: 100, has_colour: false });
    insta::with_settings!({ prepend_module_to_snapshot => false }, { insta::assert_snapshot!("exit_summary", printed) });
}

#[test]
fn any_size_can_be_drawn() {
    for (_, keys) in VIEWS {
        let bench = after(keys);
        for size in [1, 3, 6, 18, 40, 120].into_iter().flat_map(|width| [1, 5, 12, 30].map(|height| (width, height))) {
            assert_eq!(bench.screen(size).lines().count(), usize::from(size.1));
        }
    }
}

#[test]
fn without_colour_only_the_colour_is_gone() {
    let (coloured, plain) = (after("").buffer(LARGE, true), after("").buffer(LARGE, false));
    assert!(coloured.content.iter().any(|cell| cell.fg == Color::Red));
    for (coloured, plain) in coloured.content.iter().zip(&plain.content) {
        assert_eq!((plain.fg, plain.bg, coloured.bg), (Color::Reset, Color::Reset, Color::Reset));
        assert_eq!((plain.symbol(), plain.modifier), (coloured.symbol(), coloured.modifier));
    }
}

#[test]
fn text_from_outside_is_shown_not_obeyed() {
    let (mut report, odd) = (dropped(1, 59), "a\x1b[2J\u{202e}");
    (report.node, report.path[0].in_device) = (odd.into(), Some(odd.into()));
    report.service.as_mut().unwrap().name.name = odd.into();
    report.pod.as_mut().unwrap().name.name = odd.into();
    report.rule.as_mut().unwrap().neighbours[0].1 = odd.into();
    report.cause.as_mut().unwrap().fix.command = Some(odd.into());
    let screen = Bench::live([attempt(report)]).screen(LARGE);
    assert!(screen.matches(r"a\u{1b}[2J\u{202e}").count() >= 8, "{screen}");
    assert!(!screen.lines().any(|line| line.contains(is_unprintable)));
}

#[test]
fn the_node_at_fault_is_named_in_every_pane_and_on_leaving() {
    let mut bench = Bench::new(true, recording::sample::replay(recording::sample::SILENT_MASTER).unwrap());
    for (key, row) in
        [("1", "4  master1"), ("2", "100%  master1"), ("3", "firewall-drop  master1"), ("4", "master1: firewall")]
    {
        bench.press(key);
        let screen = bench.screen(SMALL);
        assert!(screen.contains("\nAt fault master1 (firewall-drop)\n") && screen.contains(row), "{screen}");
        assert!(screen.contains("Why   master1 translates") || screen.contains("; master1 dropped it"), "{screen}");
    }
    let printed = exit_summary::causes(&bench.stats, Look { width: 200, has_colour: false });
    assert!(printed.starts_with("firewall-drop on master1: 7 attempts"), "{printed}");
    assert!(printed.matches("  Fix ").count() == 1 && printed.contains("On master1: Restore the jump"), "{printed}");
}
