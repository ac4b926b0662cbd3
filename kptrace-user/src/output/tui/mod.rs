//! The live view.

use std::sync::mpsc::Receiver;

use anyhow::{Result, bail};

use crate::report::Record;

pub fn show(_records: &Receiver<Record>, _is_replay: bool) -> Result<()> {
    bail!("not written yet")
}
