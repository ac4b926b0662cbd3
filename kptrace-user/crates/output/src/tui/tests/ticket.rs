//! The saved Markdown.

use std::{fs, os::unix::fs::PermissionsExt};

use jiff::Timestamp;
use model::report::Report;

use super::records::dropped;
use crate::markdown;

#[test]
fn a_ticket_has_the_whole_story() {
    let document = markdown::document(&Report { time: Timestamp::UNIX_EPOCH, ..dropped(1, 0) }, 1);
    insta::with_settings!({ prepend_module_to_snapshot => false }, { insta::assert_snapshot!("ticket", document) });
}

#[test]
fn text_from_outside_stays_text() {
    let mut report = dropped(1, 0);
    report.cause.as_mut().unwrap().evidence = vec!["1. <b>[a](http://b)\n# c".into()];
    report.rule.as_mut().unwrap().neighbours[0].1 = "````\n\x1b".into();
    let document = markdown::document(&report, 1);
    assert!(document.contains(r"- 1\. \<b\>\[a\](http\://b)\\n\# c"), "{document}");
    assert!(document.contains("`````text\n    1 ````\\n\\u{1b}\n"), "{document}");
}

#[test]
fn a_saved_file_is_new_private_and_in_its_directory() {
    let directory = tempfile::tempdir().unwrap();
    let (report, taken) = (Report { id: "/../a-1".into(), ..dropped(1, 0) }, directory.path().join("kptrace-a-1.md"));
    fs::write(&taken, "mine").unwrap();
    let saved = markdown::save(&report, directory.path()).unwrap();
    assert_eq!(saved, directory.path().join("kptrace-a-1.2.md"));
    assert_eq!(fs::metadata(&saved).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_to_string(saved).unwrap(), markdown::document(&report, 1));
    assert_eq!(fs::read_to_string(taken).unwrap(), "mine");
}
