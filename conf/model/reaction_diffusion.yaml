_target_: node_train.zoo.reaction_diffusion
width: 8
diffusion: ${task.diffusion}
