//! `kptrace watch` on this machine.

use std::time::Duration;

use anyhow::{Result, anyhow};
use host::evidence::Evidence;
use kubernetes::Sources;
use model::{coverage::Coverage, report::Status};
use output::Feed;
use recording::Recorder;
use tokio::time::sleep;
use wire::protocol::Request;

use crate::commands::{
    agent::request,
    watch::{Options, Session},
};

pub struct Tracing(Box<Session>);

impl Tracing {
    pub async fn start(request: &Request, sources: Sources, evidence: Evidence) -> Result<Self> {
        Ok(Self(
            Session::start(Options {
                selection: request::selection(request),
                sources,
                evidence,
                has_connections: true,
            })
            .await?
            .into(),
        ))
    }

    pub async fn run(
        self,
        mut recorder: Option<Recorder>,
        feed: &mut Feed,
        signalled: impl Future<Output = ()>,
        duration: Option<Duration>,
    ) -> Result<()> {
        let Self(session) = self;
        let (notices, node) = (feed.notices(), session.start.node.clone());
        let tell = |event| _ = notices.send(Status { time: jiff::Timestamp::now(), node: node.clone(), event });
        if let Some(recorder) = &mut recorder {
            let selected = session.selected.borrow();
            let addresses = selected.asked.addresses.iter().copied().collect();
            recorder.begin(&session.start, Some(selected.narrow(Coverage { addresses, ..session.coverage.clone() })));
        }
        let stop = async {
            tokio::select! {
                () = signalled => {}
                () = sleep(duration.unwrap_or_default()), if duration.is_some() => {}
            }
        };
        let record = |input: &_| recorder.iter_mut().filter_map(|recorder| recorder.record(input)).for_each(tell);
        let traced = session.run(feed, stop, record).await;
        let recorded = recorder.map_or(Ok(()), Recorder::finish).map_err(|last_word| {
            tell(last_word);
            anyhow!("the recording is not whole")
        });
        traced.and(recorded)
    }
}
