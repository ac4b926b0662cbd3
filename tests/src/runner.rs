//! Runs lab tests under libtest's command line, several at once.

use std::{process::ExitCode, thread};

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

/// A lab spends most of its time waiting for timers, so one per processor would leave them idle.
const LABS_PER_PROCESSOR: usize = 2;

/// Each lab that runs at once needs its own API server, of some 300 MB.
const MOST_LABS: usize = 8;

pub fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}

/// A filter may be several words, separated by commas.
pub fn run(mut arguments: Arguments, mut trials: Vec<Trial>) -> ExitCode {
    if let Some(filter) = arguments.filter.take_if(|filter| filter.contains(',')) {
        trials.retain(|trial| filter.split(',').any(|word| trial.name().contains(word)));
    }
    let processors = thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert((processors * LABS_PER_PROCESSOR).min(MOST_LABS));
    libtest_mimic::run(&arguments, trials).exit_code()
}
