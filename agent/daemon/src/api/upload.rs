//! Receiving the program for a self-update. Nothing runs it until an operation names it.

use std::sync::Arc;

use axum::{
    Extension, Json,
    body::Body,
    extract::{Path, State},
};
use futures::StreamExt;
use nodeagent_host::files;
use nodeagent_proto::{Context, Problem, Result, Upload};
use sha2::{Digest, Sha256};
use tokio::io::AsyncWriteExt;

use super::{Call, Reply};
use crate::{Agent, update};

const MOST_BYTES: u64 = 512 << 20;

async fn save(agent: &Agent, body: Body, draft: &std::path::Path) -> Result<Upload> {
    let writing = format!("writing {}", draft.display());
    let mut file = tokio::fs::File::create(draft).await.context(&writing)?;
    let (mut chunks, mut hasher, mut bytes) = (body.into_data_stream(), Sha256::new(), 0);
    let cut_short = || Problem::invalid("the program did not arrive whole", "send it again");
    while let Some(chunk) =
        tokio::time::timeout(agent.gates.limits.patience(), chunks.next()).await.map_err(|_| cut_short())?
    {
        let chunk = chunk.map_err(|_| cut_short())?;
        bytes += chunk.len() as u64;
        if bytes > MOST_BYTES {
            return Err(Problem::invalid(
                format!("the program is over {} MiB", MOST_BYTES >> 20),
                "send nodeagent itself",
            ));
        }
        hasher.update(&chunk);
        file.write_all(&chunk).await.context(&writing)?;
    }
    file.sync_all().await.context(&writing)?;
    Ok(Upload { sha256: hex::encode(hasher.finalize()), bytes })
}

pub async fn receive(
    State(agent): State<Arc<Agent>>,
    Extension(call): Extension<Arc<Call>>,
    Path(sha256): Path<String>,
    body: Body,
) -> Reply<Json<Upload>> {
    let file = update::uploaded(&agent.host.paths, &sha256)?;
    let (dir, draft) = (file.parent().unwrap_or(&file), file.with_extension(format!("{:08x}", rand::random::<u32>())));
    call.record_change(&agent.audit, None, "accepted")?;
    // Only the latest is kept.
    files::remove(dir).and_then(|()| files::make_dir(dir, 0o700))?;
    match save(&agent, body, &draft).await {
        Ok(upload) if upload.sha256 == sha256 => Ok(files::rename(&draft, &file).map(|()| Json(upload))?),
        outcome => {
            files::remove(&draft)?;
            Err(Problem::invalid(
                format!("the program's SHA-256 is {}, not {sha256}", outcome?.sha256),
                "send it again",
            )
            .into())
        }
    }
}
