//! `cache_ps.ps_type`: how RecStore's clients would reach the rows.

use std::ffi::CStr;

use recore_common::{Result, error};
use serde_json::Value;

use super::file::Section;

#[derive(Clone, Copy, PartialEq)]
pub enum PsType {
    Grpc,
    Brpc,
    Rdma,
    LocalShm,
    /// In the client's own process.
    HierKv,
}

impl PsType {
    const ALL: [Self; 5] = [Self::Grpc, Self::Brpc, Self::Rdma, Self::LocalShm, Self::HierKv];

    pub fn name(self) -> &'static CStr {
        [c"grpc", c"brpc", c"rdma", c"local_shm", c"hierkv"][self as usize]
    }

    /// In any case.
    pub fn named(name: &str) -> Result<Self> {
        let found =
            Self::ALL.into_iter().find(|it| it.name().to_bytes().eq_ignore_ascii_case(name.as_bytes()));
        found.ok_or_else(|| {
            error!(
                InvalidArgument,
                "ps_type must be one of GRPC, BRPC, RDMA, LOCAL_SHM and HIERKV, not {name:?}"
            )
        })
    }

    /// That of a configuration file.
    pub fn of(file: &Value) -> Result<Self> {
        let section = file.get("cache_ps").and_then(Value::as_object).map(Section);
        let name = section.map(|it| it.get::<String>(&["ps_type"])).transpose()?.flatten();
        name.map_or(Ok(Self::Grpc), |name| Self::named(&name))
    }
}
