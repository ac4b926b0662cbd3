//! Twenty failures among thousands of other connections a second.

use anyhow::Result;
use kptrace_lab::{cluster::Mode, load::Trial};

/// Each with the watch's flags, how many others are sent, and how many a second.
const TRIALS: [(Trial, &str, u32, u32); 8] = [
    (Trial::RepliesLost, "", 20_000, 5000),
    (Trial::Dropped, "", 24_000, 6000),
    (Trial::DroppedWhileEndpointsChange, "", 24_000, 4000),
    (Trial::DroppedWhileEndpointsChange, "--no-api", 24_000, 4000),
    (Trial::DroppedWhileEndpointsChange, "--no-hooks", 24_000, 4000),
    (Trial::DroppedAmongScan, "", 50_000, 25_000),
    (Trial::DroppedAmongFlood, "", 20_000, 20_000),
    (Trial::DroppedAmongFlood, "", 40_000, 20_000),
];

pub fn run() -> Result<()> {
    println!(
        "| Trial | Others | A second | Found, of 20 | Wrong causes | Others explained | Unaccounted | Lost | Peak memory |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for (trial, flags, count, a_second) in TRIALS {
        let outcome = trial.run(Mode::IptablesNft, flags, count, a_second)?;
        let lost: Vec<_> = outcome.tally.lost.iter().filter(|(_, count)| **count > 0).collect();
        println!(
            "| {trial:?} {flags} | {count} | {:.0} | {} | {} | {} | {} | {lost:?} | {:.0} MiB |",
            outcome.a_second,
            outcome.found(),
            outcome.wrong().count(),
            outcome.others_explained(),
            outcome.unaccounted(),
            outcome.peak_mebibytes
        );
        outcome.wrong().take(1).for_each(|wrong| eprintln!("for example: {wrong:?}"));
    }
    Ok(())
}
