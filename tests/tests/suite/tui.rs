//! The TUI: the real binary in tmux, on a node of the lab.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, client::Sees, cluster::Mode, host::Host, network::plan::Node, wait, watch};

use crate::support::*;

tests![explains_the_silent_master, signals_give_the_terminal_back, needs_a_terminal];

/// The socket is in the host's own `/run`, and the server ends with the host.
const TMUX: &str = "LANG=C.UTF-8 tmux -S ~/tmux.socket -f /dev/null";

fn explains_the_silent_master() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let terminal = Terminal::watch(lab.master1(), "silent", "")?;
    terminal.wait_for(&[watch::READY, "TCP handshakes", "the API server", "Waiting for a TCP SYN to port 30465"])?;

    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    terminal.wait_for(&["kube-system/kubernetes-dashboard", "Failed 1", "KUBE-FORWARD", "✗ FORWARD", "Fix"])?;
    terminal.tmux("resize-window -x 200 -y 50")?;
    terminal.wait_for(&["ENDPOINT", "CLIENT", "▶ -P FORWARD DROP", "Undo"])?;

    terminal.tmux("send-keys s")?;
    terminal.wait_for(&["Saved kptrace-"])?;
    let ticket = lab.master1().sh("cat ~/kptrace-*.md")?;
    ensure!(ticket.starts_with("# DROPPED on master1") && ticket.contains("-j KUBE-FORWARD"), "{ticket}");

    terminal.tmux("send-keys p")?;
    terminal.wait_for(&["PAUSED"])?;
    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    terminal.wait_for(&["Failed 1"])?;
    terminal.tmux("send-keys p")?;
    terminal.wait_for(&["LIVE", "Failed 2"])?;

    terminal.tmux("send-keys q")?;
    terminal.wait_for_exit(&["firewall-drop on master1: 2 attempts to kube-system/kubernetes-dashboard", "Why"])?;
    ensure!(trace_tables(lab.master1())?.is_empty(), "the trace table was left behind");
    Ok(())
}

fn signals_give_the_terminal_back() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    // Nothing listens there, so the warning comes whether or not the view has opened yet.
    lab.master1().sh("sed -E 's|https://[0-9.]+:[0-9]+|https://127.0.0.1:1|' ~/kubeconfig >~/nowhere")?;
    for signal in ["TERM", "HUP"] {
        let terminal = Terminal::watch(lab.master1(), signal, "--kubeconfig nowhere")?;
        terminal.wait_for(&["API lost", "1 warning (w): cannot use the API server"])?;
        lab.master1().sh(&format!("kill -{signal} $(cat ~/pid)"))?;
        terminal.wait_for_exit(&["kptrace: warning: cannot use the API server"])?;
    }
    Ok(())
}

fn needs_a_terminal() -> Result<()> {
    let host = Host::new("node")?;
    let mut kptrace = host.spawn(watch::kptrace()?.args(["watch", "--no-api", "--output", "tui"]).args(PORT))?;
    ensure!(kptrace.wait()?.code() == Some(1), "expected status 1\n{}", kptrace.log());
    ensure!(kptrace.stderr_text().contains("the TUI needs a terminal"), "{}", kptrace.log());
    ensure!(kptrace.stdout_text().is_empty(), "{}", kptrace.log());
    Ok(())
}

/// A tmux session of 80 by 24.
struct Terminal<'a> {
    host: &'a Host,
    session: &'a str,
}

impl<'a> Terminal<'a> {
    /// Runs `kptrace watch`, then says how it ended and whether the terminal's modes are as they were.
    fn watch(host: &'a Host, session: &'a str, args: &str) -> Result<Self> {
        let script = format!(
            r#"cd; modes=$(stty -g)
            sh -c 'echo $$ >pid; exec "$@"' - '{}' watch --port 30465 {args}
            status=$?
            [ "$(stty -g)" = "$modes" ] && echo "status $status, modes restored"
            read -r never"#,
            watch::binary()?.display()
        );
        fs::write(host.file(session), script)?;
        host.sh(&format!("{TMUX} new-session -d -s {session} -x 80 -y 24 sh ~/{session}"))?;
        Ok(Self { host, session })
    }

    fn tmux(&self, command: &str) -> Result<String> {
        let (name, rest) = command.split_once(' ').context("the command has no arguments")?;
        self.host.sh(&format!("{TMUX} {name} -t {}: {rest}", self.session))
    }

    fn wait_for(&self, words: &[&str]) -> Result<()> {
        let mut screen = String::new();
        let waited = wait::until(&format!("{words:?} on the screen"), || {
            screen = self.tmux("capture-pane -p -J -S -")?;
            Ok(words.iter().all(|word| screen.contains(word)).then_some(()))
        });
        waited.context(screen)
    }

    fn wait_for_exit(&self, words: &[&str]) -> Result<()> {
        self.wait_for(&[words, &["status 0, modes restored"]].concat())?;
        let state = self.tmux("display-message -p 'alternate #{alternate_on}, cursor #{cursor_flag}'")?;
        ensure!(state.trim() == "alternate 0, cursor 1", "the screen was not restored: {state}");
        Ok(())
    }
}
