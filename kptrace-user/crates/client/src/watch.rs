//! `watch` on a cluster's nodes.

use std::time::Duration;

use anyhow::{Result, ensure};
use host::logging;
use model::{
    report::{Loss, Record, Status, StatusEvent},
    text,
};
use output::{Feed, Wish};
use remote::Fleet;
use tokio::time::{Instant, sleep_until};

const LOSS_INTERVAL: Duration = Duration::from_secs(1);

/// Shows the merged attempts until `stop`, the feed's end, or `duration` after all are tracing.
pub async fn watch(
    mut fleet: Fleet,
    feed: &mut Feed,
    stop: impl Future<Output = ()>,
    duration: Option<Duration>,
    says_when_ready: bool,
) -> Result<()> {
    let (mut stop, mut deadline, mut is_ready) = (std::pin::pin!(stop), None, false);
    let (mut unshown, mut next_loss, mut is_wanted) = (0, Instant::now(), true);
    while is_wanted && !fleet.has_ended() {
        if !is_ready && fleet.is_ready() {
            is_ready = true;
            deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
            greeting(&fleet).filter(|_| says_when_ready).inspect(|line| logging::say(line));
        }
        let is_running = !fleet.is_stopping();
        tokio::select! {
            biased;
            () = &mut stop, if is_running => fleet.stop(),
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if is_running && deadline.is_some() => fleet.stop(),
            wish = feed.next_wish() => match wish {
                Wish::End => is_wanted = false,
                Wish::TraceRules(is_wanted) => fleet.trace_rules(is_wanted),
            },
            () = fleet.step() => {}
        }
        fleet.answers.clear();
        unshown += feed.offer(fleet.merge.records.drain(..));
        if unshown > 0 && Instant::now() >= next_loss {
            next_loss = Instant::now() + LOSS_INTERVAL;
            unshown = feed.offer([loss(unshown)].into_iter());
        }
        is_wanted &= !feed.is_full();
    }
    let lost = (is_wanted && !fleet.is_stopping()).then(|| fleet.troubles());
    let (records, is_whole) = fleet.finish();
    feed.finish_with((unshown > 0).then(|| loss(unshown)).into_iter().chain(records).collect());
    ensure!(lost.is_none(), "no node is being traced any more: {}", lost.unwrap_or_default());
    ensure!(is_whole, "the recording is not whole");
    Ok(())
}

fn greeting(fleet: &Fleet) -> Option<String> {
    let tracing: Vec<_> = fleet.members.iter().filter(|member| member.is_ready()).collect();
    // The least evidence is what can be relied on everywhere.
    let setups = tracing.iter().filter_map(|member| member.setup.as_ref());
    let setup = setups.min_by_key(|setup| (setup.hooks, setup.rule_trace))?;
    let (selection, evidence, services) = (&setup.selection, setup.evidence(), &setup.services);
    let nodes = text::list(tracing.iter().map(|member| &member.node));
    let traffic =
        tracing.iter().filter_map(|member| member.setup.as_ref()).max_by_key(|it| it.protocols.len())?.traffic();
    Some(format!("watching {traffic} to {selection} on {nodes} ({evidence}); Services come from {services}"))
}

/// Of this machine's output, and of no node's.
fn loss(records: u64) -> Record {
    let event = StatusEvent::Lost { lost: Loss { records, ..Loss::default() } };
    Record::Status(Status { time: jiff::Timestamp::now(), node: host::name(), event })
}
