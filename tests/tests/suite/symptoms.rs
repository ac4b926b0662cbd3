//! Each symptom of the manual leads to its cause, with the command and the output that the manual shows.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    cluster::kubelets::WORKSPACE,
    host, runner,
    scenario::pattern::require_words,
    symptom::{PAGES, Symptom},
    watch,
};
use libtest_mimic::Trial;

pub fn tests() -> Result<Vec<Trial>> {
    let trial = |symptom: Symptom| runner::trial(format!("symptoms::{}", symptom.name), move || check(&symptom));
    let demo = runner::trial("symptoms::the_demo_goes_from_the_fault_to_its_fix".into(), demo);
    Ok(Symptom::all()?.into_iter().map(trial).chain([demo]).collect())
}

fn check(symptom: &Symptom) -> Result<()> {
    for name in PAGES {
        let page = fs::read_to_string(format!("{WORKSPACE}/{name}"))?;
        let Some(place) = symptom.place_in(&page) else {
            ensure!(name == PAGES[0], "{name} does not show it");
            continue;
        };
        symptom
            .check_shown(&page[place])
            .with_context(|| format!("{name} is out of date: run `cargo xtask manual`"))?;
        require_words(&page, &[&format!("cargo xtask lab --symptom {}", symptom.name)])?;
    }
    symptom.transcript().map(drop)
}

fn demo() -> Result<()> {
    let mut command = std::process::Command::new(host::lab_binary()?);
    let output = command.arg("demo").env("KPTRACE", watch::binary()?).output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "the demo failed:\n{said}");
    let after_fix = said.split_once("Apply the fix").context(said.clone())?.1;
    require_words(&said, &["DROPPED", "[firewall-drop"])?;
    require_words(after_fix, &["-j KUBE-FORWARD", "ANSWERED", "--symptom"])
}
