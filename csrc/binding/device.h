// What each binary supplies for its device.
#pragma once

#include "binding/tensor.h"
#include "core/jobs.h"
#include "core/mod_relu.h"

namespace complexnorm::binding {

void launch(const MomentsJob& job, const Device& device);
void launch(const ForwardJob& job, const Device& device);
void launch(const BackwardJob& job, const Device& device);
void launch(const RowForwardJob& job, const Device& device);
void launch(const RowBackwardJob& job, const Device& device);
void launch(const ModReluForwardJob& job, const Device& device);
void launch(const ModReluBackwardJob& job, const Device& device);
void launch(const UpdateJob& job, const Device& device);
void launch(const InvertibilityJob& job, const Device& device);

}  // namespace complexnorm::binding
