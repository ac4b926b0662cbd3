//! What keys do.

use super::{Bench, records::*};
use crate::stats::KEPT;
use crate::tui::view::{Pane, Request};

fn told(bench: &Bench) -> String {
    bench.scene().told.unwrap().id.to_string()
}

#[test]
fn the_list_follows_the_newest_until_a_row_is_chosen() {
    let mut bench = Bench::live([dropped(1, 1), dropped(2, 2)].map(attempt));
    bench.press("4");
    bench.add([attempt(dropped(3, 3))]);
    assert_eq!(told(&bench), "run-3");
    bench.press("j");
    bench.add((4..2 * KEPT as u32).map(|number| attempt(dropped(number, 4))));
    assert_eq!(told(&bench), "run-2");
    bench.press("g");
    assert_eq!(told(&bench), format!("run-{}", 2 * KEPT - 1));
}

#[test]
fn filters_narrow_the_attempts_and_esc_clears_them() {
    for (keys, expected) in [("f", 31), ("/WEB-1\n", 30), ("/shop !dropped\n", 60), ("/web-1\n\x1b", 91), ("3j\n", 1)] {
        let mut bench = Bench::live(incident());
        bench.press(keys);
        assert_eq!(bench.scene().list(Pane::Attempts).rows.len(), expected, "after {keys:?}");
    }
}

#[test]
fn letters_are_text_while_a_filter_is_typed() {
    let mut bench = Bench::live(incident());
    assert!(bench.press("/q").is_none());
    assert!(matches!(bench.press("\nq"), Some(Request::Quit)));
}

#[test]
fn what_is_saved_is_what_is_told() {
    let mut bench = Bench::live(incident());
    assert!(matches!(bench.press("js"), Some(Request::Save(report)) if report.id == "run-90"));
    assert!(Bench::live([]).press("s").is_none());
}
