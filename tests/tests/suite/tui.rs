//! The TUI: the real binary in tmux, on a node of the lab.

use std::fs;

use anyhow::{Context, Result, ensure};
use kptrace_lab::{Lab, client::Sees, cluster::Mode, host::Host, network::plan::Node, wait, watch};

use crate::support::*;

tests![
    explains_the_silent_master,
    signals_give_the_terminal_back,
    needs_a_terminal,
    a_key_traces_rules,
    a_background_job_writes_text_and_ends,
    the_screen_is_whole_after_fg,
    a_closed_terminal_leaves_a_whole_recording
];

/// The socket is in the host's own `/run`, and the server ends with the host.
const TMUX: &str = "LANG=C.UTF-8 tmux -S ~/tmux.socket -f /dev/null";

fn explains_the_silent_master() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let terminal = Terminal::watch(lab.master1(), "silent", "")?;
    terminal.wait_for(&[
        watch::READY,
        "TCP and UDP",
        "the API server",
        "Waiting for a SYN or datagram to port 30465",
    ])?;

    lab.connect(Node::Master1.node_port(), &Sees::Timeout)?;
    terminal.wait_for(&["kube-system/kubernetes-dashboard", "Failed 1", "KUBE-FORWARD", "Fix"])?;
    terminal.tmux("resize-window -x 200 -y 50")?;
    terminal.wait_for(&["ENDPOINT", "CLIENT", "✗ FORWARD", "▶ -P FORWARD DROP", "Undo"])?;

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
    terminal.wait_for_exit(&["firewall-drop on master1: 2 attempts to kube-system/kubernetes-dashboard", "Why"])
}

fn a_key_traces_rules() -> Result<()> {
    let lab = Lab::start(Mode::Nftables)?;
    let node = lab.master1();
    let refusing = Terminal::watch(node, "refusing", "--read-only")?;
    refusing.wait_for(&["LIVE"])?;
    refusing.tmux("send-keys t")?;
    refusing.wait_for(&["--read-only and --no-hooks forbid"])?;

    let terminal = Terminal::watch(node, "key", "")?;
    terminal.tmux("resize-window -x 200 -y 60")?;
    for (evidence, said, tables) in
        [("drops and hooks", "", 0), ("hooks and rules", "do not save the ruleset", 1)].repeat(2)
    {
        terminal.wait_for(&[evidence, said])?;
        ensure!(trace_tables(node)?.len() == tables, "expected {tables} tables with {evidence}");
        if tables == 1 {
            lab.visit_dashboard()?;
            terminal.wait_for(&["kube-proxy/endpoint-"])?;
        }
        terminal.tmux("send-keys t")?;
    }
    terminal.tmux("send-keys q")?;
    terminal.wait_for_exit(&[])
}

fn a_background_job_writes_text_and_ends() -> Result<()> {
    let host = lone_host()?;
    for (session, line) in [
        ("timeout", "sh -c 'timeout 20 $WATCH --duration 1s; exit $?'"),
        ("ampersand", "stty tostop; $WATCH --duration 1s & wait $!"),
        ("script", "sh -c '$WATCH --duration 1s & wait $!'"),
        ("dumb", "TERM=dumb $WATCH --duration 1s"),
    ] {
        let terminal = Terminal::shell(&host, session)?;
        terminal.type_line(&format!("{line}; echo status $?"))?;
        // The TUI would have taken its first line away with it.
        terminal
            .wait_for(&["kptrace: watching TCP handshakes and UDP flows to port 30465 (", "status 0"])
            .context(line)?;
    }
    let terminal = Terminal::shell(&host, "explicit")?;
    terminal.type_line("$WATCH --output tui & wait $!; echo status $?")?;
    terminal.wait_for(&["cannot run as a background job", "status 1"])
}

fn the_screen_is_whole_after_fg() -> Result<()> {
    let host = lone_host()?;
    let terminal = Terminal::shell(&host, "job")?;
    let whole = ["kptrace: watching TCP and UDP", "Waiting for a SYN", "q quit"];
    let signal = |name: &str| host.sh(&format!("kill -{name} $(cat ~/pid)"));
    terminal.type_line("sh -c 'echo $$ >~/pid; exec $WATCH'")?;
    for (stop, resume) in [("TSTP", "fg"), ("STOP", "fg"), ("TSTP", "bg; sleep 0.5; fg")] {
        terminal.wait_for(&whole)?;
        signal(stop)?;
        terminal.wait_for_screen(&["Stopped"])?;
        ensure!(stop == "STOP" || terminal.modes()? == "alternate 0, cursor 1", "the shell has not got its screen");
        terminal.type_line(&format!("clear; {resume}"))?;
        terminal.wait_for_screen(&whole)?;
        // A key needs no Enter only in raw mode.
        terminal.tmux("send-keys ?")?;
        terminal.wait_for(&["This help"])?;
        terminal.tmux("send-keys ?")?;
    }
    Ok(())
}

fn a_closed_terminal_leaves_a_whole_recording() -> Result<()> {
    let host = lone_host()?;
    for output in ["tui", "text"] {
        let terminal = Terminal::shell(&host, output)?;
        terminal.type_line(&format!("$WATCH --output {output} --write ~/{output}.kpt"))?;
        terminal.wait_for(&[watch::READY])?;
        host.sh(&format!("{TMUX} kill-session -t {output}"))?;
        let recording = || fs::read_to_string(host.file(&format!("{output}.kpt")));
        wait::until("the recording's end", || Ok(recording()?.ends_with("{\"end\":{}}\n").then_some(())))?;
    }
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

    /// An interactive shell, in which `$WATCH` is the command.
    fn shell(host: &'a Host, session: &'a str) -> Result<Self> {
        let watch = format!("WATCH={} watch --no-api --port 30465", watch::binary()?.display());
        host.sh(&format!("{TMUX} new-session -d -s {session} -x 80 -y 24 env '{watch}' bash --norc"))?;
        Ok(Self { host, session })
    }

    fn type_line(&self, line: &str) -> Result<()> {
        fs::write(self.host.file("line"), line)?;
        self.tmux(r#"send-keys "$(cat ~/line)" Enter"#).map(drop)
    }

    fn modes(&self) -> Result<String> {
        Ok(self.tmux("display-message -p 'alternate #{alternate_on}, cursor #{cursor_flag}'")?.trim().into())
    }

    fn tmux(&self, command: &str) -> Result<String> {
        let (name, rest) = command.split_once(' ').context("the command has no arguments")?;
        self.host.sh(&format!("{TMUX} {name} -t {}: {rest}", self.session))
    }

    /// The scrollback counts too.
    fn wait_for(&self, words: &[&str]) -> Result<()> {
        self.wait_for_capture("-S -", words)
    }

    fn wait_for_screen(&self, words: &[&str]) -> Result<()> {
        self.wait_for_capture("", words)
    }

    fn wait_for_capture(&self, range: &str, words: &[&str]) -> Result<()> {
        let mut screen = String::new();
        let waited = wait::until(&format!("{words:?} on the screen"), || {
            screen = self.tmux(&format!("capture-pane -p -J {range}"))?;
            Ok(words.iter().all(|word| screen.contains(word)).then_some(()))
        });
        waited.context(screen)
    }

    fn wait_for_exit(&self, words: &[&str]) -> Result<()> {
        self.wait_for(&[words, &["status 0, modes restored"]].concat())?;
        let state = self.modes()?;
        ensure!(state == "alternate 0, cursor 1", "the screen was not restored: {state}");
        Ok(())
    }
}
