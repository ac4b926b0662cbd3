//! Decides a whole rule from its matches.

use super::{Packet, Truth, matches};
use crate::save::{
    options::{RuleOption, options},
    sets::Sets,
};

/// A rule that the packet may match.
pub struct Applicable<'d> {
    /// The matches that could not be decided.
    pub open: Vec<Question<'d>>,
    /// How likely its `statistic` matches are to pass.
    pub chance: f64,
    /// The `-j` or `-g` option and those after it. Empty for a rule that only counts.
    pub target: Vec<RuleOption<'d>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Question<'d> {
    /// About an address, a port or a device, so asking again gets the same answer.
    Basic(RuleOption<'d>),
    Module(&'d str),
}

/// Answers to [`Question::Basic`] that a branch has assumed, for the options without their `!`.
pub type Answers<'d> = Vec<(RuleOption<'d>, bool)>;

/// `None` if the packet does not match. It reads no further than the first match that fails.
pub fn test<'d>(text: &'d str, packet: &Packet, sets: Option<&Sets>, answers: &Answers) -> Option<Applicable<'d>> {
    if port_after_comment(text).zip(packet.destination.port).is_some_and(|(wanted, port)| wanted != port) {
        return None;
    }
    let mut rule = Applicable { open: Vec::new(), chance: 1.0, target: Vec::new() };
    // The module that is being read and its options; `None` while it is the target.
    let (mut module, mut gathered) = (Some(""), Vec::new());
    for option in options(text) {
        if let Some(truth) = matches::basic(&option, packet) {
            let plain = RuleOption { is_negated: false, ..option };
            let assumed = answers.iter().find(|(asked, _)| *asked == plain);
            rule.require(
                assumed.map_or(truth, |(_, yes)| (*yes != option.is_negated).into()),
                Question::Basic(option),
            )?;
        } else if ["-m", "--match", "-j", "--jump", "-g", "--goto"].contains(&option.name) {
            rule.finish(module, &mut gathered, packet, sets)?;
            module = ["-m", "--match"].contains(&option.name).then_some(option.value);
            gathered.extend(module.is_none().then_some(option));
        } else {
            gathered.push(option);
        }
    }
    rule.finish(module, &mut gathered, packet, sets)?;
    Some(rule)
}

/// kube-proxy has a rule of this shape for every Service, and `check` tries them all for each NodePort.
fn port_after_comment(text: &str) -> Option<u16> {
    let (_, tail) = text.rsplit_once('"')?;
    tail.strip_prefix(" -m tcp --dport ")?.split(' ').next()?.parse().ok()
}

impl<'d> Applicable<'d> {
    fn finish(
        &mut self,
        module: Option<&'d str>,
        options: &mut Vec<RuleOption<'d>>,
        packet: &Packet,
        sets: Option<&Sets>,
    ) -> Option<()> {
        let Some(name) = module else {
            self.target.append(options);
            return Some(());
        };
        let truth = match (name == "statistic").then(|| chance(options)).flatten() {
            Some(chance) => {
                self.chance *= chance;
                (chance > 0.0).into()
            }
            None => matches::module(name, options, packet, sets),
        };
        options.clear();
        self.require(truth, Question::Module(if name.is_empty() { "tcp" } else { name }))
    }

    fn require(&mut self, truth: Truth, question: Question<'d>) -> Option<()> {
        self.open.extend((truth == Truth::Undecided).then_some(question));
        (truth != Truth::No).then_some(())
    }
}

fn chance(options: &[RuleOption]) -> Option<f64> {
    let option = options.iter().find(|option| ["--probability", "--every"].contains(&option.name))?;
    let value: f64 = option.value.parse().ok()?;
    let chance = if option.name == "--every" { value.recip() } else { value };
    (0.0..=1.0).contains(&chance).then_some(if option.is_negated { 1.0 - chance } else { chance })
}

impl std::fmt::Display for Question<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Basic(option) => {
                write!(f, "{}{} {}", if option.is_negated { "! " } else { "" }, option.name, option.value)
            }
            Self::Module(name) => write!(f, "-m {name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shortcut_takes_only_one_plain_port_outside_quotes() {
        let port = |tail| super::port_after_comment(&format!("-A X -p tcp -m comment --comment {tail} -j Y"));
        assert_eq!(port(r#""a/b" -m tcp --dport 80"#), Some(80));
        assert_eq!(port(r#""a/b" -m tcp ! --dport 80"#), None);
        assert_eq!(port(r#""a/b" -m tcp --dport 80:90"#), None);
        assert_eq!(port(r#""a\" -m tcp --dport 80 ""#), None);
    }
}
