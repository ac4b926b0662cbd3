//! Puts what each symptom's command really prints into the manual.

use std::fs;

use anyhow::{Result, ensure};
use kptrace_lab::{
    cluster::kubelets::WORKSPACE,
    symptom::{PAGES, Symptom},
};

pub fn refresh() -> Result<()> {
    let mut failed = Vec::new();
    for symptom in Symptom::all()? {
        eprintln!("{}", symptom.name);
        let Ok(transcript) = symptom.transcript().inspect_err(|error| eprintln!("{error:#}")) else {
            failed.push(symptom.name);
            continue;
        };
        for path in PAGES.map(|name| format!("{WORKSPACE}/{name}")) {
            let mut page = fs::read_to_string(&path)?;
            if let Some(place) = symptom.place_in(&page) {
                page.replace_range(place, &transcript);
                fs::write(path, page)?;
            }
        }
    }
    ensure!(failed.is_empty(), "these are not refreshed: {}", failed.join(", "));
    Ok(())
}
