//! Nodes that fail in ways that are hard to bring about in real ones.

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    cluster::simulation::{Conduct, Load, Simulation, node_name},
    watch::{self, Output, RECORDING, Watch},
};

const LOAD: Load = Load { attempts: 20, a_second: 100.0 };

pub fn named() -> Result<()> {
    let nodes = [
        (Conduct::Works, None),
        (Conduct::Down, Some("down")),
        (Conduct::Slow, Some("slow")),
        (Conduct::Forbidden, Some("forbidden")),
        (Conduct::OtherProtocol, Some("version")),
        (Conduct::NoPod, Some("no-agent")),
        (Conduct::Shouts, Some("failed")),
        (Conduct::OtherRelease, None),
    ];
    let simulation = Simulation::start(nodes.iter().map(|(conduct, _)| *conduct).collect(), LOAD)?;
    let watch = Watch::start(&simulation.host, &["--all-nodes", "--write", RECORDING])?;
    simulation.go();
    let output = watch.conclude(|output: &Output| {
        let joined = output.attempts().iter().filter(|attempt| attempt["hops"][1].is_object()).count();
        ensure!(joined as u64 == 2 * LOAD.attempts, "{joined} attempts were joined");
        Ok(())
    })?;
    for (index, (conduct, problem)) in nodes.into_iter().enumerate() {
        let node = node_name(index);
        let lost = output.records.iter().find(|record| record["event"] == "node-lost" && record["node"] == node);
        ensure!(lost.and_then(|lost| lost["problem"].as_str()) == problem, "{conduct:?} gave {lost:?}");
        let is_named = output.warnings().iter().any(|warning| warning.contains(&node));
        ensure!(is_named == (conduct != Conduct::Works), "{conduct:?} in:\n{}", output.stderr);
    }
    ensure!(!output.stderr.contains(['\x1b', '\x07']), "an agent reached the terminal: {:?}", output.stderr);
    output.require_schema()?;
    output.require_same_replay(&simulation.host)
}

pub fn none() -> Result<()> {
    let simulation = Simulation::start(vec![Conduct::Forbidden, Conduct::Forbidden, Conduct::Down], LOAD)?;
    let host = &simulation.host;
    let mut process = host.spawn(watch::kptrace()?.args(["watch", "--all-nodes", "--write", RECORDING]))?;
    ensure!(process.wait()?.code() == Some(1), "it did not fail\n{}", process.log());
    let said = process.stderr_text();
    let only =
        said.lines().next().filter(|_| said.lines().count() == 1).with_context(|| format!("not one line:\n{said}"))?;
    ensure!(
        only.contains("node000 and node001: an admission webhook") && only.contains("node002: error dialing"),
        "{said}"
    );
    ensure!(!host.file("watch.kpt").exists(), "a watch that did not start left its file");
    Ok(())
}
