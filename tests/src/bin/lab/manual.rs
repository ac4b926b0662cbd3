//! Puts what each symptom's command really prints into the manual.

use std::fs;

use anyhow::Result;
use kptrace_lab::{
    cluster::kubelets::WORKSPACE,
    symptom::{PAGES, Symptom},
};

pub fn refresh() -> Result<()> {
    for symptom in Symptom::all()? {
        eprintln!("{}", symptom.name);
        let transcript = symptom.transcript()?;
        for path in PAGES.map(|name| format!("{WORKSPACE}/{name}")) {
            let mut page = fs::read_to_string(&path)?;
            if let Some(place) = symptom.place_in(&page) {
                page.replace_range(place, &transcript);
                fs::write(path, page)?;
            }
        }
    }
    Ok(())
}
