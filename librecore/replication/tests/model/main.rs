//! A model of failover and moves: three servers, and two partitions with two copies each.
//!
//! It runs this crate's own `Leader`, `Replica`, `Map` and `Plan`. What carries out their decisions is
//! written again here, after `librecore/cluster/src/server/member/`, and must change when that does.
//!
//! It leaves out power losses, rollbacks, checkpoints, draining and the forming of a cluster. It checks
//! safety, not that the cluster always recovers. `--nocapture` shows the number of states, and `--ignored`
//! runs the deep searches.

mod cluster;
mod compact;
mod coordinator;
mod properties;
mod scenario;
mod search;
mod server;

use properties::*;
use scenario::{Budget, Bug, EVEN, JOINED, Scenario};

const NONE: Budget = Budget { failovers: 0, plans: 0, crashes: 0, breaks: 0, aborts: 0 };
const MANY: Budget = Budget { failovers: 6, plans: 4, crashes: 3, breaks: 2, aborts: 2 };

const EVERYTHING: [&str; 9] =
    [ACKNOWLEDGED, FAILOVER, RETRY, DEPOSED, OVERTAKEN, RECOVERED, MOVED, HEALED, REJOINED];

#[test]
fn mutations_have_one_order_despite_refusals_and_withdrawals() {
    Scenario::new(EVEN, 2, Budget { aborts: 2, ..NONE }).check(&[ACKNOWLEDGED]);
}

#[test]
fn a_failover_with_a_crash_loses_nothing() {
    Scenario::new(EVEN, 2, Budget { failovers: 1, crashes: 1, ..NONE }).check(&[
        ACKNOWLEDGED,
        FAILOVER,
        RETRY,
        DEPOSED,
        RECOVERED,
    ]);
}

#[test]
fn two_coordinators_may_compete() {
    Scenario::new(EVEN, 1, Budget { failovers: 2, ..NONE }).competing().check(&[FAILOVER, OVERTAKEN, HEALED]);
}

#[test]
fn a_crash_at_any_point_of_a_move_is_safe() {
    Scenario::new(JOINED, 1, Budget { plans: 1, failovers: 1, crashes: 1, ..NONE })
        .check(&[MOVED, FAILOVER, RECOVERED]);
}

#[test]
fn a_broken_connection_at_any_point_of_a_move_is_safe() {
    Scenario::new(JOINED, 1, Budget { plans: 1, failovers: 1, breaks: 1, ..NONE }).check(&[MOVED, FAILOVER]);
}

#[test]
fn lost_copies_are_rebuilt_and_a_deposed_server_joins_again() {
    Scenario::new(EVEN, 1, Budget { failovers: 1, plans: 1, ..NONE }).check(&[MOVED, REJOINED]);
}

#[test]
fn random_paths_with_many_faults_are_safe() {
    Scenario::new(JOINED, 2, MANY).competing().sample(200_000, &EVERYTHING);
}

mod planted {
    use super::*;

    #[test]
    fn an_early_acknowledgement_is_caught() {
        Scenario::new(EVEN, 1, Budget { failovers: 1, ..NONE })
            .assert_caught(Bug::EarlyAcknowledgement, DURABLE);
    }

    #[test]
    fn a_missing_epoch_check_is_caught() {
        let scenario = Scenario::new(JOINED, 1, Budget { plans: 1, ..NONE });
        scenario.assert_caught(Bug::NoEpochCheck, REPLICATED);
        scenario.assert_caught(Bug::NoEpochCheck, FRESH_READS);
    }

    #[test]
    fn a_start_before_the_leases_end_is_caught() {
        Scenario::new(EVEN, 1, Budget { failovers: 1, ..NONE }).assert_caught(Bug::NoLeaseWait, FRESH_READS);
    }

    #[test]
    fn an_admission_before_the_leases_end_is_caught() {
        Scenario::new(EVEN, 1, Budget { failovers: 3, ..NONE })
            .assert_caught(Bug::AdmissionBeforeLeasesEnd, FRESH_READS);
    }

    #[test]
    fn a_missing_compare_and_swap_is_caught() {
        Scenario::new(EVEN, 1, Budget { failovers: 2, ..NONE })
            .competing()
            .assert_caught(Bug::NoCompareAndSwap, REPLICATED);
    }

    #[test]
    fn a_failover_that_has_heard_from_no_member_is_caught() {
        Scenario::new(EVEN, 1, Budget { failovers: 3, ..NONE })
            .assert_caught(Bug::BlindFailover, NO_FALSE_LOSS);
    }

    #[test]
    fn running_the_epoch_of_a_failed_move_is_caught() {
        Scenario::new(JOINED, 1, Budget { plans: 1, breaks: 1, failovers: 2, ..NONE })
            .assert_caught(Bug::FailedMoveKeepsEpoch, FRESH_READS);
    }
}

mod deep {
    use super::*;

    #[test]
    #[ignore = "slow"]
    fn three_failovers_with_a_crash() {
        Scenario::new(EVEN, 1, Budget { failovers: 3, crashes: 1, ..NONE })
            .check(&[FAILOVER, HEALED, RECOVERED]);
    }

    #[test]
    #[ignore = "slow"]
    fn two_failovers_of_two_mutations() {
        Scenario::new(EVEN, 2, Budget { failovers: 2, ..NONE }).check(&[ACKNOWLEDGED, RETRY, HEALED]);
    }

    #[test]
    #[ignore = "slow"]
    fn two_coordinators_with_two_crashes() {
        Scenario::new(EVEN, 1, Budget { failovers: 2, crashes: 2, ..NONE })
            .competing()
            .check(&[OVERTAKEN, RECOVERED]);
    }

    #[test]
    #[ignore = "slow"]
    fn a_move_against_a_failover_with_a_crash_and_a_break() {
        Scenario::new(JOINED, 1, Budget { plans: 1, failovers: 1, crashes: 1, breaks: 1, ..NONE })
            .competing()
            .check(&[MOVED, OVERTAKEN, RECOVERED]);
    }

    #[test]
    #[ignore = "slow"]
    fn a_failed_move_and_two_failovers() {
        Scenario::new(JOINED, 1, Budget { plans: 1, breaks: 1, failovers: 2, ..NONE })
            .check(&[MOVED, HEALED]);
    }

    #[test]
    #[ignore = "slow"]
    fn random_paths() {
        for holders in [EVEN, JOINED] {
            Scenario::new(holders, 2, MANY).competing().sample(15_000_000, &EVERYTHING);
        }
    }
}
