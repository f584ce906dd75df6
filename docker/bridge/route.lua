-- Images that arrive by C-STORE go to Maculens, and its results go on to the archive.
-- Both are Orthanc jobs, which outlast a restart and can be submitted again.

local MAX_TRIES = 60
local PAUSE_SECONDS = tonumber(os.getenv('BRIDGE_PAUSE')) or 10
local tries = {}

function OnStoredInstance(instanceId, tags, metadata, origin)
  local job = DumpJson({ Resources = { instanceId }, Synchronous = false })
  if tags['Manufacturer'] == 'Maculens' then
    RestApiPost('/modalities/archive/store', job)
  else
    RestApiPost('/dicom-web/servers/maculens/stow', job)
  end
end

function OnJobFailure(jobId)
  tries[jobId] = (tries[jobId] or 0) + 1
  if tries[jobId] < MAX_TRIES then
    os.execute('sleep ' .. PAUSE_SECONDS)
    RestApiPost('/jobs/' .. jobId .. '/resubmit', '')
  else
    tries[jobId] = nil
    print('Giving up on job ' .. jobId)
  end
end

function OnJobSuccess(jobId)
  tries[jobId] = nil
end
