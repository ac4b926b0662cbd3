//! The engine, fed with what real kernels did in each scenario. Nothing here needs root.

mod attempts;
mod causes;
mod compaction;
mod established;
mod eviction;
mod flows;
mod ranking;
mod scheduling;
mod unreadable;

use std::sync::Arc;

use model::{
    event::PacketEvent,
    facts::{Answer, Fact, Need},
    input::{Input, Start},
    report::{Cause, Record, Report},
};
use recording::sample;

use crate::Engine;

/// A recording that a test may edit.
#[derive(Clone)]
struct Run {
    start: Start,
    inputs: Vec<Input>,
}

impl Run {
    /// `name` is as in [`sample::SCENARIOS`].
    fn of(name: &str) -> Self {
        let (start, inputs) =
            sample::inputs(sample::SCENARIOS.get(name).unwrap_or_else(|| panic!("there is no {name}")));
        Self { start, inputs }
    }

    /// With hooks and the rule trace, in iptables-nft mode.
    fn scenario(name: &str) -> Self {
        Self::of(&format!("{name}/iptables-nft/watch.kpt"))
    }

    fn all() -> impl Iterator<Item = (&'static str, Self)> {
        sample::SCENARIOS.keys().filter(|name| name.ends_with(".kpt")).map(|name| (name.as_str(), Self::of(name)))
    }

    fn facts(&mut self) -> impl Iterator<Item = &mut Fact> {
        self.inputs.iter_mut().filter_map(|input| if let Input::Fact(fact) = input { Some(fact) } else { None })
    }

    fn answers(&mut self) -> impl Iterator<Item = &mut Answer> {
        self.facts().filter_map(|fact| fact.answer.as_mut())
    }

    fn events(&mut self) -> impl Iterator<Item = &mut PacketEvent> {
        self.inputs.iter_mut().filter_map(|input| if let Input::Packet(event) = input { Some(event) } else { None })
    }

    /// What the recording never answers is unreadable. `asked` sees each question.
    fn play(&self, mut asked: impl FnMut(&Need)) -> Vec<Record> {
        let mut engine = Engine::new(self.start.clone());
        for (index, input) in self.inputs.iter().enumerate() {
            engine.feed(input.clone());
            while !engine.needs.is_empty() {
                let mut needs = std::mem::take(&mut engine.needs);
                needs.iter().for_each(&mut asked);
                needs.retain(|need| !self.inputs[index..].iter().any(|later| meets(later, need)));
                if !needs.is_empty() {
                    engine.give_up(needs);
                }
            }
        }
        engine.finish();
        engine.records
    }

    /// The last word on its only attempt.
    fn report(&self) -> Arc<Report> {
        let [only] = &sample::closed(&self.play(|_| {}))[..] else { panic!("there is not just one attempt") };
        only.clone()
    }

    fn cause(&self) -> Cause {
        self.report().cause.clone().expect("it has no cause")
    }
}

fn meets(input: &Input, need: &Need) -> bool {
    matches!(input, Input::Fact(fact) if fact.query == need.query && fact.read_at >= need.not_before)
}

fn words(cause: &Cause) -> String {
    format!("{} {} {}", cause.summary, cause.evidence.join(" "), cause.fix.summary)
}
