//! Writes a cluster's checkup for programs.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use wire::{
    Frozen,
    json::{check, write_record},
};

use super::{
    culprits::Blame,
    difference::{Difference, Differs, Side},
    grid::{Absent, Cell, Grid, Try},
};

pub fn write(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    let Grid { state, summary, nodes, limits, .. } = grid;
    let (status, absent) = (Frozen::from_model(state), grid.absent.iter().map(absent).collect());
    write_record(&check::ClusterSummary { status, summary, nodes, absent, limits }, out)?;
    grid.blames.iter().try_for_each(|it| write_record(&blame(it, grid), out))?;
    write_cells(grid, out)?;
    grid.differences.iter().try_for_each(|it| write_record(&difference(it), out))
}

pub(crate) fn write_cells(grid: &Grid, out: &mut dyn Write) -> io::Result<()> {
    grid.cells.iter().try_for_each(|it| write_record(&cell(it), out))
}

pub(crate) fn absent(Absent { node, problem, reason }: &Absent) -> check::Absent<'_> {
    check::Absent { node, problem: Frozen::from_model(problem), reason }
}

fn cell(cell: &Cell) -> check::Cell<'_> {
    check::Cell {
        node: &cell.node,
        port: cell.port,
        service: Frozen::from_model(&cell.service),
        verdict: Frozen::from_model(&cell.verdict),
        tries: cell.tries.iter().map(one_try).collect(),
        endpoints: cell.endpoints.iter().map(endpoint).collect(),
    }
}

fn blame<'a>(blame: &Blame, grid: &'a Grid) -> check::Blame<'a> {
    let cells = || blame.cells.iter().map(|index| &grid.cells[*index]);
    check::Blame {
        culprit: Frozen::from_model(&blame.culprit),
        verdict: Frozen::from_model(&blame.verdict),
        fix: Frozen::from_model(&blame.fix),
        other_causes: blame.others.iter().flat_map(|verdict| &verdict.cause).map(Frozen::from_model).collect(),
        ports: Vec::from_iter(cells().map(|cell| cell.port).collect::<BTreeSet<_>>()),
        nodes: Vec::from_iter(cells().map(|cell| cell.node.as_str()).collect::<BTreeSet<_>>()),
    }
}

fn endpoint(Try { destination, pod, verdict, .. }: &Try) -> check::Endpoint {
    let (destination, pod) = (Frozen::from_model(destination), Frozen::from_model(pod));
    check::Endpoint { destination, pod, verdict: Frozen::from_model(verdict) }
}

fn one_try(Try { from, destination, is_traced, verdict, .. }: &Try) -> check::Try<'_> {
    let (destination, verdict) = (Frozen::from_model(destination), Frozen::from_model(verdict));
    check::Try { from, destination, is_traced: *is_traced, verdict }
}

fn difference(difference: &Difference) -> check::Difference<'_> {
    check::Difference {
        port: difference.port,
        cause: Frozen::from_model(&difference.cause),
        shared_steps: difference.shared_steps,
        failing: side(&difference.failing),
        working: side(&difference.working),
        differs: difference.differs.as_ref().map(|all| all.iter().map(differs).collect()),
    }
}

fn side(Side { node, place, what }: &Side) -> check::Side<'_> {
    check::Side { node, place: place.as_deref(), what }
}

fn differs(Differs { subject, only_on_failing, only_on_working, is_order }: &Differs) -> check::Differs<'_> {
    check::Differs { subject, only_on_failing, only_on_working, is_order: *is_order }
}
